from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from tests.c_export.machines import MACHINES, call, defined, trace
from tests.cli.models import runtime_scores, save_graph, save_linear
from tests.cli.saved import changed, patterns, save_npz

RNG = np.random.default_rng(0)


def test_the_printed_command_builds_the_model(command):
    save_linear("m.onnx", ["name", 2, 3], RNG.normal(size=(4, 6)), softmax=True)
    done = command("export", "m.onnx", "--name", "net")
    assert done.status == 0 and "taking name=1" in done.out and "net.safetensors" in done.out
    (image := RNG.standard_normal((1, 2, 3), "f4")).tofile("exported/x")
    call("exported", "sh", "-c", done.out.split("with: ")[1])
    got = np.array(call("exported", "./a.out", "x").split()[3:], float)
    np.testing.assert_allclose(got, runtime_scores("m.onnx", image)[0], rtol=1e-5)


@pytest.mark.parametrize("last", ["Softmax", "Identity"])
def test_the_last_layer_trains_in_portable_c(command, last):
    u, w = RNG.standard_normal((5, 6), "f4"), RNG.standard_normal((6, 3), "f4")
    nodes = [("MatMul", "image u", "a", {}), ("Tanh", "a", "h", {}), ("MatMul", "h w", "z", {}), (last, "z", "y", {})]
    save_graph("m.onnx", nodes, ["batch", 5], 3, {"u": u, "w": w})
    done = command(*"export m.onnx --processor portable --train --freeze --lr 0.5 --size batch=2 --out c".split())
    assert f"{defined(Path('c'), 'RAM_BYTES')} bytes of RAM and {defined(Path('c'), 'FLASH_BYTES')} of" in done.out
    x, labels = RNG.standard_normal((2, 5), "f4"), [2, 0]
    for loss, _ in trace(MACHINES["portable"], Path("c"), [(x, labels)] * 2).outputs:
        chances = softmax(np.tanh(x @ u) @ w, axis=1)
        assert loss == pytest.approx(-np.log(chances[[0, 1], labels]).mean(), rel=1e-4)
        w = w - 0.5 * np.tanh(x @ u).T @ (chances - np.eye(3)[labels]) / 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.onnx", "missing.onnx"),
        ("m.onnx --size n=3", "no size named 'n'"),
        ("m.onnx --name my-model", "identifier"),
        ("m.onnx --freeze", "--train"),
        ("m.onnx --train", "(batch, classes)"),
        ("m.onnx --processor wasm32 --threads 2", "has one"),
        ("m.onnx --processor portable --memory-limit 100", "can be met"),
        ("m.onnx --out m.onnx/c", "m.onnx/c"),
    ],
)
def test_refuses_in_one_line_and_writes_nothing(command, arguments, words):
    save_linear("m.onnx", ["batch", 5], np.zeros((1, 5)))
    assert words in command("export", *arguments.split()).refusal()
    assert not Path("exported").exists()


def test_a_size_with_two_bounds_is_an_argument_of_the_call(command):
    save_linear("m.onnx", ["batch", 2, 3], RNG.normal(size=(4, 6)), softmax=True)
    assert command(*"export m.onnx --train --size batch=2:8 --out c".split()).status == 0
    header = Path("c/model.h").read_text()
    assert "MODEL_SIZE0_BATCH_MAX 8" in header and "model_step(long size0_batch," in header


def test_the_header_holds_the_class_names_as_text(command, tmp_path):
    names = ['a "b" */', "c??-\\%s", "żółw"]
    save_npz(tmp_path, changed(patterns(), "y", lambda y: np.array(names)[y]))
    assert command(*"train --data data.npz --backend numpy --model mlp --epochs 1 --out run".split()).status == 0
    assert command("export", "run/model.onnx", "--processor", "portable").status == 0
    Path("exported/names.c").write_text("""#include <stdio.h>
        #include "model.h"
        const char *names[] = MODEL_INFO_CLASS_NAMES;
        int main(void) {
            printf("%s|%s|%s|", names[0], names[1], names[2]);
            printf("%s|%d", MODEL_INFO_SCORES, MODEL_INFO_WHITE > MODEL_INFO_BLACK);
        }""")
    call("exported", "cc", "-std=c11", "-Wall", "-Werror", "names.c")
    assert call("exported", "./a.out").split("|") == [*names, "logits", "1"]
