import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"staticgraph": "staticgraph", "passes": "staticgraph/passes", "exporters": "staticgraph/exporters"}


def test_the_wheel_holds_every_source_file(tmp_path):
    """An ignore pattern or a link can drop data and headers from a wheel without a word."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{place}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, place in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert packed == expected


def test_a_tree_without_links_imports(tmp_path):
    for folder in FOLDERS:
        skipped = shutil.ignore_patterns("passes", "exporters", "__pycache__")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=skipped)
    script = "import staticgraph.passes as p, staticgraph as sg; sg.export_c; print(p.__file__)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert Path(done.stdout.strip()) == tmp_path / "passes" / "__init__.py"
