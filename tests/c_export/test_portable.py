"""What only the portable form does. Each step is built as a library, and called from here."""

import ctypes
import json

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.c_export.machines import STRICT, arguments, call, defined
from tests.c_export.models import BATCH, training

BAD_FILE, OUT_OF_RANGE, TOO_SMALL = 2, 5, 6


class Library:
    def __init__(self, function, folder, *flags, **options):
        sg.export_c(function, folder, processor="portable", **options)
        call(folder, "cc", "-O1", *STRICT, *flags, "-shared", "-fPIC", "model.c", "-lm", "-o", "model.so")
        self.folder, self.code = folder, ctypes.CDLL(str(folder / "model.so"))

    def step(self, *inputs, status=0):
        outputs = [array for role, array in arguments(self.folder) if role == "OUT"]
        assert self.code.model_step(*(array.ctypes for array in [*inputs, *outputs])) == status
        return outputs

    def save(self):
        buffer = ctypes.create_string_buffer(defined(self.folder, "SAVED_BYTES"))
        assert self.code.model_save_buffer(buffer, ctypes.c_size_t(len(buffer))) == 0
        return buffer.raw

    def load(self, content):
        return self.code.model_load_buffer(content, ctypes.c_size_t(len(content)))


def last_layer():
    return training("cnn", slice(-2, None))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Without any extension of GCC, as another compiler would see it."""
    return Library(last_layer()[0], tmp_path_factory.mktemp("portable"), "-DSG_PLAIN_C", "-Wno-unused", batch=BATCH)


@pytest.fixture
def device(built):
    built.code.model_reset()
    return built


def test_needs_no_file_and_resumes_from_a_buffer(device):
    assert {path.name for path in device.folder.iterdir()} == {"model.h", "model.c", "main.c", "model.so"}
    step, batches = last_layer()
    start, first = device.save(), device.step(*batches[0])
    middle, second = device.save(), device.step(*batches[1])
    np.testing.assert_allclose(first + second, [step(*batch) for batch in batches[:2]], rtol=1e-5)
    assert device.load(middle + b"\xff" * 100) == 0 and device.step(*batches[1]) == second
    device.code.model_reset()
    assert device.save() == start and device.step(*batches[0]) == first


def test_refusals_change_nothing(device):
    x, t = last_layer()[1][0]
    other = device.save()
    device.step(x, t)
    before = device.save()
    damaged = [other[:-1], other[:20], b"", bytes(len(other)), b"\xff" * len(other)]
    damaged += [other[:at] + bytes([other[at] ^ 1 << at % 8]) + other[at + 1 :] for at in range(0, len(other), 3)]
    assert {device.load(content) for content in damaged} == {BAD_FILE}
    device.step(x, t + 5, status=OUT_OF_RANGE)
    short = ctypes.create_string_buffer(len(before))
    assert device.code.model_save_buffer(short, ctypes.c_size_t(len(before) - 1)) == TOO_SMALL
    assert not any(short.raw) and device.save() == before


def test_checkpoints_are_tied_to_the_frozen_weights(device, tmp_path):
    step, batches = last_layer()
    step(*batches[0])
    step.save_state(tmp_path / "whole")
    assert device.load((tmp_path / "whole").read_bytes()) == 0
    np.testing.assert_allclose(device.step(*batches[1]), [step(*batches[1])], rtol=1e-5)

    (tmp_path / "part").write_bytes(part := device.save())
    assert "0.W" not in json.loads(part[8 : 8 + int.from_bytes(part[:8], "little")])
    resumed = last_layer()[0]
    assert resumed.load_state(tmp_path / "part") == {}
    np.testing.assert_allclose(resumed(*batches[2]), step(*batches[2]), rtol=1e-5)

    step.state["0.W"].value = step.state["0.W"].value + 1
    with pytest.raises(sg.FormatError, match="frozen weights"):
        step.load_state(tmp_path / "part")
    step.save_state(tmp_path / "whole")
    assert device.load((tmp_path / "whole").read_bytes()) == BAD_FILE
    assert Library(step, tmp_path / "other", "-O0", batch=BATCH).load(part) == BAD_FILE


def test_frozen_weights_take_no_ram(tmp_path):
    sg.seed(0)
    x, t, head = sg.input("x", (1, 32, 6, 6)), sg.input("t", (1,), "int32"), nn.Linear(3)
    body = nn.Sequential(nn.Convolution2D(32, 64, 3), nn.BatchNormalization(64), F.relu, nn.Linear(96), F.relu)
    loss = F.softmax_cross_entropy(head(body(x)), t)
    step = sg.compile([x, t], loss, updates=optim.SGD(head.parameters(), 0.1).minimize(loss), backend="numpy")
    sg.export_c(step, tmp_path, processor="portable")
    call(tmp_path, "cc", "-O0", "-fno-pic", "-c", "model.c")
    read_only, data, bss = map(int, call(tmp_path, "size", "model.o").splitlines()[1].split()[:3])
    weights = 4 * (32 * 64 * 9 + 1024 * 96)
    assert data == 0 and bss < defined(tmp_path, "RAM_BYTES") < 32 << 10
    assert weights < read_only and weights < defined(tmp_path, "FLASH_BYTES") < 1.5 * weights


def test_frozen_filters_are_packed_as_the_kernels_read_them(tmp_path):
    rng = np.random.default_rng(0)

    def w(*shape):
        return sg.parameter(rng.standard_normal(shape, "f4"))

    x = sg.input("x", (2, 6, 9, 8))
    ys = [
        F.convolution_2d(x, w(7, 6, 3, 2), stride=(2, 1), pad=1),
        F.convolution_2d(x, w(10, 3, 3, 3), dilate=2, groups=2),
        F.convolution_2d(x, w(6, 1, 3, 3), pad=1, groups=6),
        F.convolution_2d(x, w(5, 6, 1, 1)),
        F.deconvolution_2d(x, w(6, 5, 4, 3), stride=(2, 3), pad=1),
        F.deconvolution_2d(x, w(6, 3, 2, 2), stride=2, groups=3),
    ]
    outputs, image = [*ys, *(sg.grad(F.sum(y * y), x) for y in ys)], rng.standard_normal(x.shape, "f4")
    function = sg.compile([x], outputs, backend="numpy")
    wanted = sg.compile([x], outputs, backend="numpy", optimize=False)(image)
    for got, want in zip(Library(function, tmp_path, "-O0").step(image), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


def test_memory_limit_bounds_the_ram(tmp_path):
    step, batches = training("transformer")
    sg.export_c(step, tmp_path, processor="portable", batch=BATCH)
    with pytest.raises(sg.MemoryLimitError) as refusal:
        sg.export_c(step, tmp_path / "none", processor="portable", batch=BATCH, memory_limit=1000)
    limit = refusal.value.required_bytes
    assert limit < 0.9 * defined(tmp_path, "RAM_BYTES") and not (tmp_path / "none").exists()
    limited = Library(training("transformer", memory_limit=limit)[0], tmp_path / "limited", "-O0", batch=BATCH)
    assert defined(limited.folder, "RAM_BYTES") <= limit
    np.testing.assert_allclose([limited.step(*x)[0] for x in batches], [step(*x) for x in batches], rtol=1e-5)


@pytest.mark.parametrize("processor", ["portable", "wasm32"])
def test_counts_beyond_32_bits_are_refused(processor, tmp_path):
    x = sg.input("x", (50_000,))
    function = sg.compile([x], F.sum(F.tanh(x[:, None] * x[None])), backend="numpy")
    with pytest.raises(sg.ShapeError, match="32 bits"):
        sg.export_c(function, tmp_path, processor=processor)
