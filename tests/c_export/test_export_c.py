import json
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.runtime.models import bits, training
from tests.runtime.test_checkpoints import VERSION_1, VERSION_2

STRICT = ["cc", "-O2", "-Wall", "-Werror"]


def build(folder, *sources):
    done = subprocess.run(
        [*STRICT, *sources, "-lm", "-pthread"], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[:3000]


def run(folder, *arguments):
    return subprocess.run([folder / "a.out", *arguments], cwd=folder, capture_output=True, text=True, check=False)


def lenet_step(**options):
    sg.seed(0)
    x, t = sg.input("x */ ??/", ("batch", 1, 16, 16)), sg.input("t", ("batch",), "int32")
    model = nn.Sequential(
        *(nn.Convolution2D(1, 16, 5, pad=2), F.relu, lambda h: F.max_pooling_2d(h, 2)),
        *(nn.Convolution2D(16, 24, 3, pad=1), nn.BatchNormalization(24), F.relu, nn.Dropout(0.2), nn.Linear(10)),
    )
    scale = sg.parameter(np.ones((), "f4"), name='sc"ale\\ größe')
    loss = F.softmax_cross_entropy(model(x, train=True) * scale, t)
    updates = optim.Adam([*model.parameters(), scale]).minimize(loss)
    return sg.compile([x, t], {"the loss": loss}, updates=updates, threads=2, **options)


TRAINER = """
#include <stdio.h>
#include "net.h"
static float x[NET_IN0_X_COUNT];
static int32_t t[NET_IN1_T_COUNT];
int main(int argc, char **argv) {
    if (argc != 2 || net_step(x, t, 0) != NET_NOT_LOADED) return 10;
    int status = net_load(argv[1]);
    if (status) return status;
    t[3] = 10;
    if (net_step(x, t, 0) != NET_OUT_OF_RANGE) return 11;
    t[3] = 0;
    for (int i = 0; i < NET_IN0_X_COUNT; i++) x[i] = i % 7;
    return net_step(x, t, 0) || net_save("trained.safetensors");
}
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "new folder"
    sg.export_c(lenet_step(backend="numpy"), folder, name="net", batch=8)
    build(folder, "-c", "net.c")
    return folder


def test_trains_with_no_python(exported):
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((4, 8, 1, 16, 16), "f4"), rng.integers(0, 10, (4, 8), "i4")
    images.tofile(exported / "x.bin")
    labels.tofile(exported / "t.bin")
    build(exported, "main.c", "net.o")
    assert run(exported).stdout.count("out0_the_loss") == 3
    losses = [float(line.split()[-1]) for line in run(exported, "x.bin", "t.bin").stdout.splitlines()]
    step = lenet_step(backend="numpy", optimize=False)
    np.testing.assert_allclose(losses, [step(x, t)["the loss"] for x, t in zip(images, labels)], rtol=1e-4)


def test_checkpoints_go_both_ways(exported):
    (exported / "trainer.c").write_text(TRAINER)
    build(exported, "trainer.c", "net.o")
    step, x, t = lenet_step(backend="native"), (np.arange(8 * 256) % 7).astype("f4").reshape(8, 1, 16, 16), [0] * 8
    step(x, t)
    step.save_state(exported / "later.safetensors", {"epoch": "1"})
    assert run(exported, "later.safetensors").returncode == 0
    resumed = lenet_step(backend="native")
    resumed.load_state(exported / "trained.safetensors")
    step(x, t)
    assert (resumed.state["adam.t"].value == 2).all()
    np.testing.assert_allclose(resumed(x, t)["the loss"], step(x, t)["the loss"], rtol=1e-3)

    (exported / "cut").write_bytes((exported / "later.safetensors").read_bytes()[:-1])
    assert [run(exported, name).returncode for name in ("missing", "cut", "main.c")] == [1, 2, 2]


COPIER = """
#include <stdio.h>
#include "model.h"
int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) printf("%d ", model_load(argv[i]));
    return model_save("copy");
}
"""


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copier")
    sg.export_c(training("numpy")[0], folder, batch=2)
    (folder / "copier.c").write_text(COPIER)
    build(folder, "copier.c", "model.c")
    return folder


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_reads_each_version_and_writes_the_bytes_that_python_would(copier, file):
    assert run(copier, file).stdout.split() == ["0"]
    step, _, _ = training("numpy")
    step.load_state(file)
    step.save_state(copier / "expected")
    assert (copier / "copy").read_bytes() == (copier / "expected").read_bytes()


@pytest.mark.parametrize("doubt", ["step counts", "optimizers"])
def test_refuses_a_file_of_version_1_whose_order_matters(tmp_path, doubt):
    a, b = (sg.parameter(np.float32([0]), name) for name in "ab")
    if doubt == "step counts":
        updates = optim.Adam([a, b]).minimize(a)
    else:
        updates = optim.SGD([a], 1).minimize(a) | optim.SGD([b], 2).minimize(b)
    step = sg.compile([], [], updates=updates, backend="numpy")
    step()
    sg.export_c(step, tmp_path)
    (tmp_path / "copier.c").write_text(COPIER)
    build(tmp_path, "copier.c", "model.c")
    arrays = {name: variable.value for name, variable in step.state.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "old", {"staticgraph.format_version": "1"})
    step.load_state(tmp_path / "old", same_order=True)
    step.save_state(tmp_path / "new")
    assert run(tmp_path, "old", "new").stdout.split() == ["2", "0"]


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_reads_json_in_any_order_and_spacing(copier, file):
    whole = file.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    text = json.dumps(json.loads(whole[8:end], object_pairs_hook=lambda pairs: dict(pairs[::-1])), indent=1).encode()
    (copier / "reordered").write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
    assert run(copier, "reordered").stdout.split() == ["0"]
    step, _, _ = training("numpy")
    step.load_state(copier / "reordered")
    step.save_state(copier / "expected")
    assert (copier / "copy").read_bytes() == (copier / "expected").read_bytes()


def test_damaged_checkpoint_changes_nothing(copier):
    whole = VERSION_2.read_bytes()
    damaged = [whole.replace(b'version":"2"', b'version":"1"'), whole + b"x"]
    damaged.append(damaged[0].replace(b"checksum", b"checksun"))
    for place in [*range(0, len(whole), 7), len(whole) - 1]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
    names = [f"damaged{number}" for number in range(len(damaged))]
    for name, content in zip(names, damaged):
        (copier / name).write_bytes(content)
    assert run(copier, "model.safetensors", *names).stdout.split() == ["0"] + ["2"] * len(names)
    step, _, _ = training("numpy", seed=3)
    step.load_state(copier / "copy")
    assert bits(step) == bits(training("numpy")[0])


def test_checkpoint_with_parameters_in_another_order_is_refused(copier):
    step, model, _ = training("numpy")
    loss = F.softmax_cross_entropy(model(step.inputs[0], train=True), step.inputs[1])
    for name, order in ("same", 1), ("reversed", -1):
        updates = optim.Adam(model.parameters()[::order]).minimize(loss)
        sg.compile(step.inputs, loss, updates=updates, backend="numpy").save_state(copier / name)
    assert run(copier, "same", "reversed").stdout.split() == ["0", "2"]


def test_two_element_types_and_constants(tmp_path):
    rng = np.random.default_rng(1)
    w, table = rng.standard_normal((5, 3)), rng.standard_normal((4, 5), "f4")
    ids = sg.input("ids", (2,), "int64")
    rows = F.embed_id(ids, table) @ table.T @ table
    sg.export_c(sg.compile([ids], F.tanh(F.cast(rows, "f8") @ sg.parameter(w) / 9)), tmp_path)
    build(tmp_path, "main.c", "model.c")
    got = np.array(run(tmp_path).stdout.splitlines()[-1].split()[3:], float)
    np.testing.assert_allclose(got, np.tanh(table[[0, 0]] @ table.T @ table @ w / 9).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model", "n": 1}, "identifier"),
        ({}, r"\['n'\]"),
        ({"n": 1}, "twice.*test_export_c"),
        ({"n": 1, "processor": "portable", "memory_limit": 10**6}, "twice.*test_export_c"),
        ({"n": 1, "processor": "arm"}, "aarch64"),
        ({"n": 1, "memory_limit": "1k"}, "number of bytes"),
        ({"sizes": [1]}, "dict"),
    ],
)
def test_refusals_write_nothing(tmp_path, options, message):
    x = sg.input("x", ("n",))
    function = sg.compile([x], sg.CustomOp(lambda a: 2 * a, name="twice")(x))
    with pytest.raises(sg.Error, match=message):
        sg.export_c(function, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_inputs_count_against_the_two_gigabytes(tmp_path):
    """The step holds 1.2 GB, and main.c as much again."""
    x = sg.input("x", ("n",))
    with pytest.raises(sg.MemoryLimitError, match="static memory"):
        sg.export_c(sg.compile([x], F.sum(x), backend="numpy"), tmp_path, n=300_000_000)


@pytest.mark.parametrize("size", ["name", "directory", "function", "sizes", "processor", "memory_limit"])
def test_a_size_may_have_the_name_of_an_argument(size, tmp_path):
    x = sg.input("x", (size, 2))
    function = sg.compile([x], x + 1, backend="numpy")
    sg.export_c(function=function, directory=tmp_path, name="net", sizes={size: 9})
    assert "NET_IN0_X_COUNT 18" in (tmp_path / "net.h").read_text()
