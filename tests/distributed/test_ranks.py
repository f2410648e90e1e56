import json
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import checkpoint
from staticgraph.cores import usable_cores
from tests.distributed.jobs import launch, needs_launcher, run_program
from tests.distributed.programs import convnet, images, momentum
from tests.runtime.models import ROOT, batch, training

pytestmark = needs_launcher


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_like_one_process_on_the_whole_batch(backend, ranks, tmp_path):
    """The same job checks sums, dropout streams, running statistics and resuming, to start fewer processes."""
    alone, _, _ = training("numpy")
    alone.save_state(tmp_path / "from1")
    status, output = run_program(ranks, "behave", backend, tmp_path)
    assert status == 0 and output.count("is done") == ranks, output

    sg.seed(0)
    x, t, model = sg.input("x", ("batch", 2, 6, 6)), sg.input("t", ("batch",), "int32"), convnet()
    loss = F.softmax_cross_entropy(model(x), t)
    updates = momentum(model.parameters(), 0.01).minimize(loss)
    step = sg.compile([x, t], loss, updates=updates, backend="numpy", optimize=False)
    losses = [step(*images(index)) for index in range(10)]
    assert len({(tmp_path / f"rank{rank}").read_bytes() for rank in range(ranks)}) == 1
    stored = checkpoint.read(tmp_path / "rank0")
    np.testing.assert_allclose(json.loads(stored.metadata["losses"]), losses, atol=1e-5)
    for name, variable in step.state.items():
        np.testing.assert_allclose(stored.arrays[name], variable.value, rtol=0, atol=1e-5, err_msg=name)

    alone.load_state(tmp_path / f"from{ranks}")
    assert np.isfinite(alone(*batch(0)))


def test_shards_cores_schedules_and_refusals():
    status, output = run_program(2, "cooperate", STATICGRAPH_THREADS="", CORES_ALONE=str(usable_cores()))
    assert status == 0 and output.count("is done") == 2, output


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("kill", "another rank has died"),
        ("kill, deaf", "Killed"),  # The survivor handles interrupts itself, as the train command does.
        ("raise", "rank 1 of 2 ends the job: BoundsError"),
        ("caught", "left an exchange unfinished, after BoundsError"),
        ("exit", "rank 1 has ended, while rank 0 needs it for a step"),
        ("early", "rank 1 of 2 ends the job: RuntimeError: no data here"),
    ],
)
def test_failing_rank_ends_the_job(how, message, tmp_path):
    status, output = run_program(2, "fail", how, tmp_path / "state", seconds=30)
    for listing in tmp_path.glob("segments"):
        for segment in listing.read_text().split():
            Path(segment).unlink(missing_ok=True)
    assert status != 0 and message in output, output
    if how != "early":
        step, _, _ = training("numpy")
        done = int(step.load_state(tmp_path / "state")["step"]) + 1
        assert done in (4, 5) and step.state["random"].value[1] == done


def test_without_mpi4py_ranks_do_not_train_apart():
    code = "import sys; sys.modules['mpi4py'] = None; from staticgraph import distributed; print(distributed.shard(4))"
    status, output = launch(2, "-c", code)
    assert status != 0 and "pip install mpi4py" in output and "slice(" not in output, output


def test_example_resumes_on_another_number_of_ranks(tmp_path):
    arguments = (ROOT / "examples/data_parallel.py", "--checkpoint", tmp_path / "state", "--epochs")
    status, output = launch(2, *arguments, 2, STATICGRAPH_BACKEND="numpy")
    assert status == 0 and output.count("epoch 2 on 2 ranks") == 1, output
    status, output = launch(1, *arguments, 4, STATICGRAPH_BACKEND="numpy")
    assert status == 0 and output.startswith("epoch 3 on 1 ranks") and float(output.split()[-1]) > 0.9, output
