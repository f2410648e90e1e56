#!/usr/bin/env bash
# The native backend in a Python for Windows under Wine, and in one for Linux on aarch64 under QEMU.
#   tests/cross/hosts.sh [windows] [aarch64]
# It needs Debian or Ubuntu on x86-64, micromamba, and the project's own environment on the PATH. It installs the
# emulators with apt, and all else under CROSS_FOLDER.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
folder="${CROSS_FOLDER:-$root/.venv/cross}"
version=3.11 # From 3.12 on, Python asks Windows for its name in a way that Wine 8 lacks.

# In the current folder: conda-forge's Python for a platform, the wheels of the dependencies, and our own wheel.
install_python() {
  local platform="$1" site="$2"
  shift 2
  local pip=(pip install --quiet --no-warn-conflicts --no-compile --upgrade --target "$site")
  pip+=(--python-version "$version" --only-binary :all:)
  if [ ! installed -nt "$root/pyproject.toml" ]; then
    command -v micromamba >/dev/null || { echo "this needs micromamba, to install Python for $platform" >&2; exit 2; }
    [ -d python ] || micromamba create --quiet --yes --prefix "$PWD/python" --platform "$platform" \
      --override-channels --channel conda-forge "python=$version"
    "${pip[@]}" "$@"
    touch installed
  fi
  "${pip[@]}" --no-deps --no-build-isolation "$root"
}

windows() {
  "$root/tests/cross/install_debian.sh" wine wine64
  # Wine 8 lacks system calls that later releases of safetensors and pydantic make.
  install_python win-64 python/Lib/site-packages --platform win_amd64 "$root[ziglang]" safetensors==0.4.0 pydantic==2.5.0 colorama
  export WINEPREFIX="$PWD/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
  # Wine's C runtime lacks functions that NumPy calls. Microsoft's own comes with Python, and kernels link to it too.
  [ -d wine ] || wine winecfg -v win10
  cp python/ucrtbase.dll wine/drive_c/windows/system32
  WINEDLLOVERRIDES+=";ucrtbase=n,b"
  # Python cannot use a file that Wine has inherited as a standard stream, so it gets pipes.
  run() { : | env -u PYTHONPATH -u CC wine "$folder/windows/python/python.exe" "$@" 2>&1 | cat; }
}

aarch64() {
  "$root/tests/cross/install_debian.sh" qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  install_python linux-aarch64 "python/lib/python$version/site-packages" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$root"
  # The emulated Python starts a cross-compiler, which runs at full speed.
  run() {
    env -u PYTHONPATH CC="${CROSS_CC:-aarch64-linux-gnu-gcc}" \
      qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$folder/aarch64/python/bin/python$version" "$@"
  }
}

[ $# -gt 0 ] || set -- windows aarch64
for host in "$@"; do
  [[ "$host" =~ ^(windows|aarch64)$ ]] || { echo "got $host, expected windows or aarch64" >&2; exit 2; }
  mkdir -p "$folder/$host"
  (
    cd "$folder/$host"
    "$host"
    rm -rf work && mkdir work && cd work
    export STATICGRAPH_CACHE=cache
    python "$root/tests/cross/visitor.py" send
    run -m staticgraph info
    run "$root/tests/cross/visitor.py" receive
    python "$root/tests/cross/visitor.py" take_back
    run -m staticgraph train --backend native --epochs 1
    run "$root/tests/vectors/run.py" --backend native
  )
  echo "$host: passed"
done
