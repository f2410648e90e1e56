"""What happens before all ranks have met: imports, children and early failures."""

import textwrap
from pathlib import Path

import pytest

from tests.distributed.jobs import launch, needs_launcher

pytestmark = needs_launcher


@pytest.fixture
def run(tmp_path):
    def on_two_ranks(code):
        (script := tmp_path / "script.py").write_text(textwrap.dedent(code))
        return launch(2, script, seconds=60)

    return on_two_ranks


def test_one_rank_imports_and_asks_between_the_scripts_own_messages(run):
    status, output = run("""
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            import staticgraph.cli
            from staticgraph import distributed

            assert (distributed.rank(), distributed.size(), distributed.shard(4)) == (1, 2, slice(2, 4))
        print("sum", MPI.COMM_WORLD.allreduce(3))
    """)
    assert status == 0 and output.count("6") == 2, output


def test_one_rank_imports_in_a_job_that_never_starts_mpi(run):
    status, output = run("""
        import os

        if os.environ["PMI_RANK"] == "0":
            import staticgraph.cli, staticgraph.distributed
        print("done")
    """)
    assert status == 0 and output.count("done") == 2, output


def test_ranks_that_import_at_different_times_exchange_and_notice_an_exit(run):
    status, output = run("""
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 0:
            import staticgraph.distributed
        MPI.COMM_WORLD.Barrier()
        import staticgraph as sg
        from staticgraph import distributed

        w = sg.parameter([7.0 + distributed.rank()])
        distributed.broadcast([w])
        assert w.value[0] == 7
        if distributed.rank() == 0:
            try:
                distributed.broadcast([w])
            except sg.BackendError as error:
                print(error)
    """)
    assert status == 0 and "rank 1 has ended" in output, output


def test_spawned_children_are_alone_and_forked_ones_cannot_exchange(run):
    status, output = run("""
        import multiprocessing, subprocess, sys

        import staticgraph as sg
        from staticgraph import distributed

        def ask():
            try:
                distributed.broadcast([sg.parameter([1.0])])
            except sg.BackendError:
                return distributed.rank(), distributed.size(), "refused"
            return distributed.rank(), distributed.size()

        def in_child(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply_async(ask).get(40)

        if __name__ == "__main__":
            early = in_child("spawn"), in_child("fork")
            assert ask() == (distributed.rank(), 2)
            assert early == (in_child("spawn"), in_child("fork")) == ((0, 1), (distributed.rank(), 2, "refused"))
            code = "from staticgraph import distributed; assert distributed.size() == 1"
            subprocess.run([sys.executable, "-c", code], check=True)
            print("done")
    """)
    assert status == 0 and output.count("done") == 2, output


def test_a_worker_is_alone_even_if_its_rank_never_imported_the_package(run):
    status, output = run("""
        import multiprocessing

        def ask():
            from staticgraph import distributed

            return distributed.size()

        if __name__ == "__main__":
            from mpi4py import MPI

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply_async(ask).get(40) == 1
    """)
    assert status == 0, output


@pytest.mark.parametrize("other", ["distributed.broadcast([])", "time.sleep(100)"])
def test_a_failure_before_the_first_use_ends_the_job(run, tmp_path, other):
    status, output = run(f"""
        import os, pathlib, re, time
        from staticgraph import distributed
        from staticgraph.distributed import startup

        def abort(*arguments, abort=startup.abort):  # MPICH removes its shared memory only at a clean end.
            if (maps := pathlib.Path("/proc/self/maps")).exists():
                ready.write_text(" ".join(re.findall(r"/dev/shm/mpich_\\w+", maps.read_text())))
            abort(*arguments)

        ready = pathlib.Path(__file__).with_name("ready")
        if os.environ["PMI_RANK"] == "0":
            ready.touch()
            {other}
        while not ready.exists():
            time.sleep(0.01)
        startup.abort, startup.SECONDS_TO_REACH_THE_OTHERS = abort, {1 if "sleep" in other else 30}
        raise RuntimeError("no data here")
    """)
    for segment in (tmp_path / "ready").read_text().split():
        Path(segment).unlink(missing_ok=True)
    assert status != 0 and "RuntimeError: no data here" in output, output


def test_ranks_on_one_gpu_are_told_before_nccl_starts(run):
    """CuPy is a stand-in that knows only where its GPU is."""
    status, output = run("""
        import sys
        from types import SimpleNamespace

        import pytest
        import staticgraph as sg
        from staticgraph import distributed
        from staticgraph.distributed import nccl

        gpu = SimpleNamespace(pci_bus_id="0000:17:00.0")
        sys.modules["cupy.cuda"] = SimpleNamespace(Device=lambda: gpu)
        sys.modules["cupy.cuda.nccl"] = SimpleNamespace(available=False)
        with pytest.raises(sg.BackendError, match="ranks 0 and 1 share the GPU 0000:17:00.0"):
            nccl.channel()
        gpu.pci_bus_id = f"0000:0{distributed.rank()}:00.0"
        with pytest.raises(sg.BackendError, match="pip install nvidia-nccl-cu12"):
            nccl.channel()
        print("done")
    """)
    assert status == 0 and output.count("done") == 2, output
