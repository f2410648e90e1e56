"""An export, and a save from C, lose nothing that was in the folder."""

import os
import stat

import pytest

import staticgraph as sg
from staticgraph import nn
from tests.c_export.test_export_c import build, run

pytestmark = pytest.mark.filterwarnings("error")

FILES = ["main.c", "model.c", "model.h", "model.safetensors"]


def export(folder, outputs, **options):
    x = sg.input("x", (1, 4))
    return sg.export_c(sg.compile([x], nn.Linear(outputs)(x), backend="numpy", threads=1), folder, **options)


def test_files_that_nobody_has_touched_are_replaced(tmp_path):
    export(tmp_path, 2)
    assert sorted(export(tmp_path, 3).files) == sorted(os.listdir(tmp_path)) == FILES
    build(tmp_path, "main.c", "model.c")
    assert len(run(tmp_path).stdout.splitlines()[0].split("out0")[1].split()) == 3


@pytest.mark.parametrize("edit", [lambda text: "int main(void) { return 42; }", lambda text: text.replace("3", "5")])
def test_an_edited_main_program_stays(tmp_path, edit):
    export(tmp_path, 2, processor="portable")
    main = tmp_path / "main.c"
    main.write_text(own := edit(main.read_text()))
    assert "main.c" not in export(tmp_path, 3, processor="portable").files and main.read_text() == own


@pytest.mark.parametrize("name", FILES[1:])
def test_another_file_that_has_changed_is_renamed(tmp_path, name):
    export(tmp_path, 2)
    for number in (1, 2):
        (tmp_path / name).write_bytes(own := (tmp_path / name).read_bytes() + b" " * number)
        with pytest.warns(RuntimeWarning, match=f"kept as {name}.old{number}"):
            export(tmp_path, 3)
        assert (tmp_path / f"{name}.old{number}").read_bytes() == own
    assert len(os.listdir(tmp_path)) == len(FILES) + 2


def test_a_save_from_c_keeps_permissions_and_other_files(tmp_path):
    export(tmp_path, 2)
    saver = 'int main(void) { return model_load("model.safetensors") || model_save("private"); }'
    (tmp_path / "main.c").write_text(f'#include "model.h"\n{saver}\n')
    build(tmp_path, "main.c", "model.c")
    others = [tmp_path / "private.partial", tmp_path / "private.0.partial"]
    for file in (tmp_path / "private", *others):
        file.write_bytes(b"mine")
        file.chmod(0o600)
    assert run(tmp_path).returncode == 0
    assert (tmp_path / "private").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
    assert [file.read_bytes() for file in others] == [b"mine"] * 2
