import sys
import types

import numpy as np
import pytest

import staticgraph as sg
from staticgraph import distributed, nn
from staticgraph.cores import thread_count
from staticgraph.distributed import nccl
from tests.runtime.models import run_python


def test_one_process_is_one_rank(backend):
    w, x = sg.parameter([1.0, 2.0]), sg.input("x", ("batch", 2))
    distributed.broadcast([w])
    assert (distributed.rank(), distributed.size(), distributed.shard(5)) == (0, 1, slice(0, 5))
    mean, nothing = distributed.all_reduce([x * w, None], weight=x.shape[0])
    function = sg.compile([x], [mean, distributed.all_reduce(x, "sum")], backend=backend)
    np.testing.assert_array_equal(function([[3, 4]]), [[[3, 8]], [[3, 4]]])
    assert nothing is None and function.plan(batch=1).sent_bytes == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: distributed.all_reduce([x], "max"), "'mean' or 'sum'"),
        (lambda x: distributed.all_reduce([x], "sum", weight=2), "only with op='mean'"),
        (lambda x: distributed.all_reduce([x], weight=x), "scalar"),
        (lambda x: distributed.all_reduce([x], weight=-1), "at least 0"),
        (lambda x: distributed.all_reduce([np.int32([1])]), "int32"),
        (lambda x: distributed.all_reduce([x > 0], "sum"), "bool"),
        (lambda x: distributed.broadcast([x]), "expected parameters"),
        (lambda x: distributed.broadcast(nn.Linear(3)), "no weights yet"),
        (lambda x: distributed.shard(-1), "number of samples"),
    ],
)
def test_mistakes_show_before_there_are_several_ranks(call, message):
    with pytest.raises(sg.Error, match=message):
        call(sg.input("x", (2,)))


def test_one_process_needs_no_mpi4py():
    code = "import sys; sys.modules['mpi4py'] = None; from staticgraph import distributed; print(distributed.size())"
    assert run_python(code).stdout == "1\n"


def test_launcher_of_another_mpi_is_refused():
    code = "from staticgraph import distributed; distributed.rank()"
    done = run_python(code, OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="0")
    assert done.returncode != 0 and ("train apart" in done.stderr or "Open MPI" in done.stderr), done.stderr


def test_ranks_of_one_host_divide_its_cores(monkeypatch):
    monkeypatch.delenv("STATICGRAPH_THREADS", raising=False)
    monkeypatch.setattr("staticgraph.cores.performance_cores", lambda: 14)
    monkeypatch.setattr("staticgraph.cores._cgroup_cores", lambda: 64)
    monkeypatch.setenv("PMI_SIZE", "64")
    assert (thread_count(), thread_count(5)) == (1, 5)
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    assert thread_count() == 3


@pytest.mark.parametrize("unique_id", [(-3, 7), b"\xfd\x07"])
def test_nccl_calls_are_ordered_against_the_current_stream(unique_id, monkeypatch):
    """Against a stand-in for CuPy, which records the calls. It shows their order, not that they run on a GPU."""
    log = []

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr = "side" if non_blocking else "current"

        def record(self):
            return f"{self.ptr} after {len(log)}"

        def wait_event(self, event):
            log.append((self.ptr, event))

    class Communicator:
        def __init__(self, *arguments):
            assert arguments == (2, unique_id, 0)

        def allReduce(self, *arguments):
            log.append(arguments)

    space = types.SimpleNamespace
    library = space(available=True, get_unique_id=lambda: unique_id, NcclCommunicator=Communicator)
    library.NCCL_SUM, library.NCCL_FLOAT32 = "sum", "float"
    monkeypatch.setitem(sys.modules, "cupy.cuda", space(Stream=Stream, get_current_stream=Stream))
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", library)
    channel = nccl.Channel(space(rank=0, size=2, gather=lambda value: [value, None]))
    channel.start_sum(space(dtype=np.dtype("f4"), size=6, data=space(ptr=64)))
    channel.finish_sum()
    assert log == [("side", "current after 0"), (64, 64, 6, "float", "sum", "side"), ("current", "side after 2")]
