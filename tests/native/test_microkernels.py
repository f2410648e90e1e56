"""The table of microkernels. The compiler splits vectors that this machine lacks, so every row runs anywhere."""

import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from staticgraph.backends.native import backend as native
from staticgraph.backends.native import microkernels, source
from staticgraph.backends.native.cpu import Cpu, from_macros
from staticgraph.backends.native.extensions import EXTENSIONS
from staticgraph.backends.native.microkernels import (
    BF16,
    F32,
    FAST_BFLOAT16,
    I8,
    MICROKERNELS,
    Element,
    Loops,
    Microkernel,
    Tile,
)
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import FLAGS, GCC_FLAGS, find_toolchain
from staticgraph.backends.native.unit import Unit
from tests import small_workloads

ZIG = [sys.executable, "-m", "ziglang", "cc"]
NEON = Cpu(("neon",))
COMPILERS_FOR_NEON = {
    "gcc": ["aarch64-linux-gnu-gcc", *FLAGS, *GCC_FLAGS],
    "zig": [*ZIG, "-target", "aarch64-linux-gnu", *FLAGS, "-fno-sanitize=undefined", "-g0"],
}
PRELUDE = """
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#define PASTED(a, b) a##_##b
#define JOINED(a, b) PASTED(a, b)
static long packed_steps;
static int between(int low, int high) { return low + rand() % (high - low + 1); }
"""


def run(folder, text, compiler=None, launcher=()):
    compiler = compiler or [*find_toolchain().command, *find_toolchain().flags, "-O0", "-DSG_CHECKED"]
    (folder / "test.c").write_text(PRELUDE + text)
    subprocess.run([*compiler, "-ffp-contract=fast", "test.c", "-o", "test.exe"], cwd=folder, check=True)
    return subprocess.run([*launcher, folder / "test.exe"], cwd=folder, capture_output=True, text=True, check=False)


def random_products(cpu):
    text = Path(__file__).with_name("products.c").read_text()
    main = """int main(void) {
        for (int i = 0; i < 600; i++) { one_product_float(); one_product_double(); }
        assert(packed_steps > 0);
    }"""
    return compose([Unit(operand, "tile.h", text, operand) for operand in ("float", "double")], cpu) + main


def assembly_of(function, cpu, compiler, folder, operand="float", driver="matmul.h"):
    (folder / "matmul.c").write_text(compose([Unit("", driver, operand=operand)], cpu))
    command = [*compiler, "-ffp-contract=fast", "-S", "-o", "matmul.s", "matmul.c"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return re.search(rf"^{function}\S*:.*?\.cfi_endproc", (folder / "matmul.s").read_text(), re.M | re.S)[0]


def test_every_row_can_be_chosen():
    for row in MICROKERNELS:
        assert set(row.needs) <= {*EXTENSIONS, "portable", FAST_BFLOAT16}
        assert Cpu(row.needs).microkernel(row.operand) is row


@pytest.mark.parametrize(
    ("macros", "bits", "tile"),
    [
        ("__AVX__ __FMA__ __AVX2__ __AVX512F__", 512, (6, 4)),
        ("__AVX__ __FMA__ __AVX2__", 256, (6, 2)),
        ("__AVX__", 256, (5, 2)),
        ("__SSE2__", 128, (5, 2)),
        ("__aarch64__", 128, (6, 4)),
    ],
)
def test_a_compiler_gets_the_tiles_of_the_manual(macros, bits, tile):
    row = from_macros(macros.split()).microkernel(F32)
    assert (8 * row.vector_bytes, row.tile) == (bits, tile)


@pytest.mark.parametrize("needs", dict.fromkeys(row.needs for row in MICROKERNELS), ids="+".join)
def test_products_of_every_form(needs, tmp_path):
    done = run(tmp_path, random_products(Cpu(needs)))
    assert done.returncode == 0, done.stderr


@pytest.mark.cross
@pytest.mark.parametrize("compiler", COMPILERS_FOR_NEON)
def test_products_on_aarch64(compiler, tmp_path):
    launcher = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    done = run(tmp_path, random_products(NEON), [*COMPILERS_FOR_NEON[compiler], "-UNDEBUG"], launcher)
    assert done.returncode == 0, done.stderr


def test_a_broken_precondition_is_named(tmp_path):
    """Seven rows are no whole tiles, so the loop would write beyond c."""
    main = """int main(void) {
        prefetch_queue queue = {0};
        gemm_f32_5x2(&(product){.rows = 7, .taps = 1, .depth = 1, .b_step = 8, .prefetches = &queue}, 0, 7);
    }"""
    done = run(tmp_path, compose([Unit("main", "tile.h", main, "float")], Cpu()))
    assert done.returncode and "(end - first) % height == 0" in done.stderr


PLAIN_LOOPS = """#include "product.h"

SG_INLINE void plain_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    enum { GROUP = SG_DEPTH_INTERLEAVE };
    for (; first < end; first += height) {
        const gemm_operand *rows[SG_MOST_TILE_ROWS];
        tile_sums sums;
        find_rows(rows, p, first, height);
        clear_sums(sums, height, vectors);
        for (sg_int t = 0; t < p->taps; t++)
            for (sg_int k = 0; k < p->depth; k++) {
                const gemm_operand *b = p->b + (p->b_taps ? p->b_taps[t] : t * p->depth * p->b_step);
                b += k / GROUP * GROUP * p->b_step + k % GROUP;
                const sg_int at = (p->a_taps ? p->a_taps[t] : 0) + k * p->a_step;
                for (int i = 0; i < height; i++)
                    for (int n = 0; n < vectors * LANES; n++)
                        sums[i][n / LANES][n % LANES] += rows[i][at] * b[n * GROUP];
            }
        store_rows(sums, p, first, height, vectors);
    }
}
"""


@pytest.fixture
def add_row(monkeypatch):
    def add(operand, total, **fields):
        row = Microkernel(("new",), operand, total, 16, Tile(3, 3), Loops("new.h", "plain_igemm"), **fields)
        monkeypatch.setattr(microkernels, "MICROKERNELS", [row, *MICROKERNELS])
        return Cpu(("new",))

    real_text = source.header_text
    monkeypatch.setattr(source, "header_text", lambda name: PLAIN_LOOPS if name == "new.h" else real_text(name))
    return add


def test_a_new_microkernel_is_one_row_and_one_header(add_row, monkeypatch):
    toolchain = replace(find_toolchain(), cpu=add_row(F32, F32, narrow_rows=5, edge_rows=2))
    monkeypatch.setattr(native, "find_toolchain", lambda: toolchain)
    work = small_workloads.build("grouped")
    step, oracle = work.step(backend="native"), small_workloads.build("grouped").step(backend="numpy")
    for _ in range(2):
        np.testing.assert_allclose(step(*work.batch(5)), oracle(*work.batch(5)), rtol=1e-4)
    assert "igemm_f32_3x3" in step.source(batch=5)


def test_operands_may_be_narrower_than_sums(add_row, tmp_path):
    cpu = add_row(Element("i8", "sg_i8", 1), Element("i32", "sg_i32", 4), depth_interleave=4)
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (7, 8)), rng.integers(-128, 128, (8, 12))
    interleaved = b.reshape(2, 4, 12).transpose(0, 2, 1)
    a_text, b_text, c_text = (", ".join(map(str, x.ravel())) for x in (a, interleaved, a @ b))
    main = f"""int main(void) {{
        const sg_i8 a[] = {{{a_text}}}, b[] = {{{b_text}}};
        sg_i32 c[7 * 12], expected[] = {{{c_text}}};
        prefetch_queue queue = {{0}};
        const product p = {{a, b, c, .a_pitch = 8, .c_pitch = 12, .a_step = 1, .b_step = 12, .rows = 7, .taps = 1,
                            .depth = 8, .prefetches = &queue}};
        igemm_i8_i32_3x3(&p, 0, 7);
        return memcmp(c, expected, sizeof c);
    }}"""
    assert run(tmp_path, compose([Unit("main", "microkernel.h", main, "sg_i8")], cpu)).returncode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 assembly")
@pytest.mark.parametrize("compiler", ["gcc -march=znver3", "gcc -march=haswell", "clang -march=znver3", "zig"])
def test_the_widest_tile_stays_in_registers(compiler, tmp_path, monkeypatch):
    """A compiler that keeps the sums or the columns in memory gives right results, up to eight times as slowly."""
    if compiler != "zig" and not shutil.which(compiler.split()[0]):
        pytest.skip("needs that compiler")
    monkeypatch.setenv("CC", subprocess.list2cmdline([*ZIG, "-march=haswell"]) if compiler == "zig" else compiler)
    toolchain = find_toolchain()
    function = assembly_of("gemm_f32_6x2", toolchain.cpu, [*toolchain.command, *toolchain.flags], tmp_path)
    operands = re.findall(r"vfmadd\d+ps\s+([^#\n]+)", function)
    assert len(operands) >= 12
    assert [text for text in operands if "(" in text or "[" in text] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 assembly")
@pytest.mark.parametrize("compiler", [["gcc"], ZIG], ids=["gcc", "zig"])
def test_bfloat16_is_one_instruction_for_each_sum_in_registers(compiler, tmp_path):
    flags = [*FLAGS, *(GCC_FLAGS if compiler == ["gcc"] else ["-fno-sanitize=undefined", "-g0"])]
    command = [*compiler, *flags, "-march=skylake-avx512" if compiler == ["gcc"] else "-march=skylake_avx512"]
    function = assembly_of("gemm_bf16_f32_6x4", Cpu(("avx512f", FAST_BFLOAT16)), command, tmp_path, BF16.c_type)
    subprocess.run([*command, "-c", "matmul.c"], cwd=tmp_path, check=True)
    steps = [block for block in re.split(r"^\.L\w+:|^\s+j\w+\s.*", function, flags=re.M) if "vdpbf16ps" in block]
    main_loops = [block for block in steps if block.count("vdpbf16ps") == 24]  # The last few steps are unrolled.
    assert main_loops
    for block in main_loops:
        assert len(re.findall(r"vp?broadcast\w+\s+[^%\s]*\(", block)) == 6
        assert not re.findall(r"vmov\w+\s+%zmm", block)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 assembly")
@pytest.mark.parametrize(
    ("features", "vectors", "instruction"),
    [
        (("avx512f", "avx512vnni"), 4, "vpdpbusd"),
        (("avx512f", "avx512bw"), 4, "vpmaddwd"),
        (("avx", "avx2", "avxvnni"), 2, "{vex} vpdpbusd"),
    ],
)
def test_integer_sums_stay_in_registers(features, vectors, instruction, tmp_path):
    cpu = Cpu((*features, "fma"))
    command = ["gcc", *FLAGS, *GCC_FLAGS, *(f"-m{name}" for name in cpu.features)]
    function = assembly_of(f"igemm_i8_f32_6x{vectors}", cpu, command, tmp_path, I8.c_type, "convolution.h")
    subprocess.run([*command, "-c", "matmul.s"], cwd=tmp_path, check=True)
    blocks = re.split(r"^\.L\w+:|^\s+j\w+\s.*", function, flags=re.M)
    (loop,) = (block for block in blocks if block.count(instruction) == 6 * vectors)
    assert not re.findall(r"vmov\w+\s+%[yz]mm", loop)


@pytest.mark.parametrize("compiler", [pytest.param("gcc", marks=pytest.mark.cross), "zig"])
def test_neon_multiplies_by_lane_in_registers(compiler, tmp_path):
    function = assembly_of("gemm_f32_6x4", NEON, COMPILERS_FOR_NEON[compiler], tmp_path)
    blocks = re.split(r"^\.L\w+:|^\s+(?:b|b\.?\w\w|[ct]bn?z)\s.*", function, flags=re.M)
    by_lane = [block for block in blocks if re.search(r"fmla.*\.s\[3\]", block)]
    # Four steps along the depth, and one step down the rows.
    assert {block.count("fmla") for block in by_lane} == {96, 24}
    for block in by_lane:
        loaded_vectors = len(re.findall(r"ldu?r\s+[qsd]", block)) + 2 * len(re.findall(r"ldp\s+[qsd]", block))
        assert loaded_vectors == {96: 22, 24: 6}[block.count("fmla")]  # Broadcasts would take 40 and 10.
        assert not re.findall(r"\b(?:dup|ld1r|fmul|fadd)\b|\bst[urp]+\s+q", block)
