import pytest

import staticgraph as sg
from staticgraph.optim import schedules


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.cosine(1.0, 3), [1, 0.75, 0.25, 0, 0]),
        (schedules.cosine(2.0, 4, warmup=2, final=1.0), [1, 2, 2, 1.5, 1, 1]),
        (schedules.one_cycle(1.0, 4, rise=0.5), [0.25, 0.75, 0.75, 0.25, 0]),
        (schedules.one_cycle(1.0, 2, rise=0), [0.75, 0.25, 0]),
        (schedules.one_cycle(1.0, 2, rise=1), [0.25, 0.75, 0]),
        (schedules.step_decay(8.0, 2, factor=0.5), [8, 8, 4, 4, 2]),
    ],
)
def test_rates(schedule, rates):
    assert [schedule(step) for step in range(len(rates))] == pytest.approx(rates)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.cosine(1.0, 5, warmup=5),
        lambda: schedules.one_cycle(1.0, 0),
        lambda: schedules.one_cycle(1.0, 5, rise=2),
        lambda: schedules.step_decay(-1.0, 5),
    ],
)
def test_bad_values_are_refused(make):
    with pytest.raises(sg.ArgumentError):
        make()
