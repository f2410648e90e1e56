"""NVIDIA's own compilers take the generated source. They need no GPU."""

import shutil
import subprocess
import sys

import pytest

import staticgraph as sg
import staticgraph.functions as F
from examples.benchmarks.engines.on_staticgraph import StaticGraph
from examples.benchmarks.workloads import WORKLOADS
from staticgraph import nn, optim
from staticgraph.backends.cupy.nvrtc import Compiler
from tests.small_workloads import NAMES

ELF = b"\x7fELF"

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")


def workload_source(name):
    return StaticGraph(backend="numpy").function(WORKLOADS[name]).source("cupy")


def other_dtypes_source():
    """What no workload has: each dtype, and names that would break out of a comment."""
    index, outputs = sg.input("*/ #error", (40,), "int64"), []
    xs = [
        sg.input(dtype, (40, 9000), dtype)
        for dtype in ("float16", "float64", "int32", "int64", "int16", "uint8", "bool")
    ]
    for x in xs[:2]:
        rows = F.embed_id(index, x)
        outputs += [F.tanh(x) ** x, F.cast(x, "int32"), F.cast(x, "float16"), sg.grad(rows, x, rows)]
    outputs += [F.inv(F.cholesky(xs[1][:, :40]))]
    outputs += [reduction(x) for x in xs[:4] for reduction in (F.sum, F.max, F.min)]
    outputs += [sg.CustomOp(abs, name="*/ #error")(F.cast(x, "float32")) for x in xs[4:]]
    return sg.compile([index, *xs], outputs, backend="numpy").source("cupy")


@pytest.mark.parametrize("name", NAMES)
def test_nvrtc_compiles_the_full_workloads(name):
    source = workload_source(name)
    assert Compiler().compile(source, "sm_90").startswith(ELF)
    assert "cuBLAS" in source and "atomicAdd" not in source


def test_nvrtc_compiles_the_other_dtypes():
    assert Compiler().compile(other_dtypes_source(), "sm_90").startswith(ELF)


def test_nvrtc_compiles_loops():
    x, lengths = sg.input("x", ("batch", "time", 5)), sg.input("lengths", ("batch",), "int32")
    layers = [nn.LSTM(5, 8, bidirectional=True), nn.GRU(16, 8)]
    h = layers[1](layers[0](x, lengths=lengths)[0])[1]
    h = sg.while_loop(lambda h: F.max(h) < 9, lambda h: sg.cond(F.sum(h) > 0, F.exp, F.absolute, h), h, max_steps=7)
    grads = sg.grad(h, [p for layer in layers for p in layer.parameters()])
    source = sg.compile([x, lengths], grads, backend="numpy").source("cupy", batch=4, time=9)
    assert "tanh" in source and Compiler().compile(source, "sm_90").startswith(ELF)


def test_nvrtc_compiles_transformers():
    ids, table = sg.input("ids", (2, 4096), "int32"), nn.EmbedID(100_000, 32)
    block = nn.TransformerBlock(32, 4, causal=True, rotary=True, dropout=0.1)
    loss = F.sum(block(table(ids), train=True))
    updates = optim.Adam([table.W, *block.parameters()], sparse=[table.W]).minimize(loss)
    decoded = block(table(ids[:, :1]), cache=nn.KeyValueCache(16, batch=2))
    source = sg.compile([ids], decoded, updates=updates, backend="numpy").source("cupy")
    assert Compiler().compile(source, "sm_90").startswith(ELF)


def test_nvrtc_compiles_the_library():
    x = sg.input("x", (30, 40))
    outputs = [
        F.sort(x),
        F.cumsum(x, 1),
        F.lgamma(x),
        F.fmod(x, F.sinh(x)),
        F.arctan(F.cast(x, "f8")),
        sg.random.normal(9),
    ]
    assert Compiler().compile(sg.compile([x], outputs, backend="numpy").source("cupy"), "sm_90").startswith(ELF)


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    compiler = Compiler()
    newest = max(compiler.capabilities())
    assert compiler.architecture(90) == "sm_90"
    ptx = compiler.compile("__global__ void f() {}", compiler.architecture(990))
    assert f".target sm_{newest}".encode() in ptx and ptx.endswith(b"\0")
    with pytest.raises(sg.BackendError, match=r"dropped this GPU's compute capability, 2\.0"):
        compiler.architecture(20)


def test_nvrtc_reports_its_log():
    with pytest.raises(sg.BackendError, match="undeclared_thing"):
        Compiler().compile("__global__ void f() { undeclared_thing(); }", "sm_90")


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")
def test_nvcc_compiles_the_same_source(tmp_path):
    (tmp_path / "step.cu").write_text(workload_source("sru"))
    subprocess.run(["nvcc", "-cubin", "-arch=sm_90", "--fmad=false", "step.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "step.cubin").read_bytes().startswith(ELF)
