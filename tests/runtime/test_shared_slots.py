"""State that parameters share follows their names into a program that lists them in another order."""

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import optim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def parameters(names="abc"):
    return [sg.parameter(np.float32([0]), name) for name in names]


def descent(weights, *optimizers, **options):
    """The gradients are all 1, so each step of Adam has the length of its rate, if its count is right."""
    loss, updates = F.sum(sum(weights[1:], weights[0])), {}
    for optimizer in optimizers:
        updates |= optimizer.minimize(loss, **options)
    return sg.compile([], loss, updates=updates, backend="numpy")


def values(weights):
    return [-weight.value.item() for weight in weights]


def test_step_counts_follow_their_parameters(path):
    a, b, c = weights = parameters()
    adam = optim.Adam(weights, 0.1)
    for moving in ([a], [a], [a, b]):
        descent(moving, adam)()
    descent(weights, adam).save_state(path)
    a, b, c = weights = parameters()
    resumed = descent(weights, optim.Adam([b, c, a], 0.1))
    resumed.load_state(path)
    assert resumed.state["adam.t"].value.tolist() == [1, 0, 3]
    resumed()
    assert_allclose(values(weights), [0.4, 0.2, 0.1], rtol=1e-4)


def test_resume_with_parameters_in_another_order(backend, tmp_path):
    """Adam's count of steps belongs to a parameter's name, as its moments do, not to its place in the list."""

    def program(order):
        head, body = sg.parameter(np.float32([1]), "head"), sg.parameter(np.float32([1]), "body")
        adam = optim.Adam([head, body][::order], 0.1)
        losses = F.sum(head * 2), F.sum(head * 2 + body * 3)
        return head, body, *(sg.compile([], loss, updates=adam.minimize(loss), backend=backend) for loss in losses)

    *_, warm_up, step = program(1)
    for _ in range(5):
        warm_up()
    step.save_state(tmp_path / "state.safetensors")
    head, body, _, resumed = program(-1)
    resumed.load_state(tmp_path / "state.safetensors")
    resumed()
    # Under a steady gradient each step of Adam has the length of the rate.
    assert_allclose([head.value, body.value], [[0.4], [0.9]], rtol=1e-4)


def test_functions_that_share_an_optimizer_restore_their_own_counts(tmp_path):
    def program(order):
        weights = parameters()
        adam = optim.Adam(weights[::order], 0.1)
        return [descent([weight], adam) for weight in weights]

    for calls, step in enumerate(program(1), 1):
        for _ in range(calls):
            step()
        step.save_state(tmp_path / str(calls))
    for calls, step in reversed(list(enumerate(program(-1), 1))):
        step.load_state(tmp_path / str(calls))
    assert step.state["adam.t"].value.tolist() == [3, 2, 1]


@pytest.mark.parametrize("used", [3, 2], ids=["all groups", "one group idle"])
def test_rates_follow_their_groups(path, used):
    def program(order, rates):
        weights = parameters()
        groups = [{"params": [weight], "lr": lr} for weight, lr in zip(weights, rates)]
        return weights[:used], descent(weights[:used], optim.SGD(groups[::order]))

    program(1, [1, 2, 3])[1].save_state(path)
    weights, resumed = program(-1, [9, 9, 9])
    resumed.load_state(path)
    resumed()
    assert values(weights) == [1, 2, 3][:used]


def test_two_optimizers_in_one_function_keep_their_own_state(path):
    a, b = weights = parameters("ab")
    first, second = optim.Adam([a], 0.1), optim.Adam([b], 0.5)
    descent([a], first)()
    descent(weights, first, second).save_state(path)
    a, b = weights = parameters("ab")
    resumed = descent(weights, optim.Adam([b]), optim.Adam([a]))
    resumed.load_state(path)
    resumed()
    assert_allclose(values(weights), [0.2, 0.5], rtol=1e-4)


def test_two_moving_averages_keep_their_own_counts(path):
    def program(order):
        a, b = parameters("ab")
        first, second = optim.MovingAverage([a], 0.5), optim.MovingAverage([b], 0.5)
        parts = [first.after({a: a + 1}), second.after({b: b + 1})]
        steps = [
            sg.compile([], [], updates=u, backend="numpy") for u in (parts[0], parts[::order][0] | parts[::order][1])
        ]
        return *steps, [first.averages[a], second.averages[b]]

    warm_up, step, _ = program(1)
    warm_up()
    step.save_state(path)
    _, resumed, averages = program(-1)
    resumed.load_state(path)
    resumed()
    assert [average.value.item() for average in averages] == [1.5, 1]


def test_parameters_from_several_groups_are_refused(path):
    a, b, c = weights = parameters()
    descent(weights, optim.SGD([{"params": [a, b], "lr": 1}, {"params": [c], "lr": 2}])).save_state(path)
    with pytest.raises(sg.FormatError, match=r"sgd.lr.1 were saved with sgd.lr.0 and sgd.lr.1"):
        descent(weights, optim.SGD([{"params": [a]}, {"params": [b, c]}])).load_state(path)


@pytest.mark.parametrize("trained", [0, 2], ids=["fewer", "others"])
def test_rate_carries_over_to_an_optimizer_of_other_parameters(path, trained):
    weights = parameters()
    descent(weights, optim.SGD(weights[:2], 0.5)).save_state(path)
    sgd = optim.SGD([weights[trained]], 9)
    descent(weights, sgd).load_state(path)
    assert sgd.lr == 0.5


def without_records(path):
    """The file as the first release wrote it, which did not say whom an array serves."""
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, {"staticgraph.format_version": "1"})


def test_version_1_gives_its_step_counts_to_the_parameters_that_have_moments(path):
    a, b, c = weights = parameters()
    adam = optim.Adam(weights, 0.1)
    descent([a], adam)()
    descent(weights, adam).save_state(path)
    without_records(path)
    a, b, c = weights = parameters()
    resumed = descent(weights, optim.Adam([b, c, a], 0.1))
    resumed.load_state(path)
    resumed()
    assert_allclose(values(weights), [0.2, 0.1, 0.1], rtol=1e-4)


def test_version_1_asks_about_unequal_step_counts(path):
    def program():
        weights = parameters("ab")
        adam = optim.Adam(weights, 0.1)
        return weights, descent(weights[:1], adam), descent(weights, adam)

    _, warm_up, step = program()
    warm_up()
    step()
    step.save_state(path)
    without_records(path)
    weights, _, resumed = program()
    with pytest.raises(sg.FormatError, match="unequal step counts in adam.t.*same_order=True"):
        resumed.load_state(path)
    assert values(weights) == [0, 0]
    resumed.load_state(path, same_order=True)
    resumed()
    assert_allclose(values(weights), [0.3, 0.2], rtol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_version_1_finds_two_optimizers_by_their_rates_or_asks(path, order):
    def program(order, rates):
        weights = parameters("ab")
        return weights, descent(weights, *[optim.SGD([w], lr) for w, lr in zip(weights, rates)][::order])

    program(1, [1, 2])[1].save_state(path)
    without_records(path)
    weights, resumed = program(order, [1, 2])
    resumed.load_state(path)
    resumed()
    assert values(weights) == [1, 2]
    weights, resumed = program(1, [9, 9])
    with pytest.raises(sg.FormatError, match="which of sgd.lr and sgd.lr_1.*same_order=True"):
        resumed.load_state(path)
    resumed.load_state(path, same_order=True)
    resumed()
    assert values(weights) == [1, 2]


def test_version_1_finds_two_optimizers_by_their_numbers_of_parameters(path):
    a, b, c = weights = parameters()
    descent(weights, optim.Adam([a], 0.1), optim.Adam([b, c], 0.5)).save_state(path)
    without_records(path)
    a, b, c = weights = parameters()
    resumed = descent(weights, optim.Adam([b, c]), optim.Adam([a]))
    resumed.load_state(path)
    resumed()
    assert_allclose(values(weights), [0.1, 0.5, 0.5], rtol=1e-4)


def test_two_averages_of_one_parameter_follow_their_decays(path):
    def program(decays):
        (a,) = parameters("a")
        averages, updates = {decay: optim.MovingAverage([a], decay) for decay in decays}, {a: a + 1}
        for average in averages.values():
            updates = average.after(updates)
        return sg.compile([], [], updates=updates, backend="numpy"), {
            d: each.averages[a] for d, each in averages.items()
        }

    step, _ = program([0.5, 0.75])
    step()
    step()
    step.save_state(path)
    resumed, averages = program([0.75, 0.5])
    resumed.load_state(path)
    assert {decay: average.value.item() for decay, average in averages.items()} == {0.5: 1.5, 0.75: 1.25}
    with pytest.raises(sg.FormatError, match="which of a.average and a.average_1"):
        program([0.9, 0.99])[0].load_state(path)


@pytest.mark.parametrize(("shared", "rates"), [("a", [1, 1]), ("ab", [1, 2])], ids=["by parameters", "by rates"])
def test_two_optimizers_of_one_parameter_keep_their_own_moments(path, shared, rates):
    def program(order):
        a, b = parameters("ab")
        # The first gets gradients of 1 and the second of 10, and their steps add up.
        both = [(optim.SGD([a, b][: len(shared)], rates[0], 0.5), 1), (optim.SGD([a, b], rates[1], 0.5), 10)]
        parts = [sgd.minimize(F.sum(a + b) * scale) for sgd, scale in both[::order]]
        updates = parts[0] | parts[1] | {w: sum(part.get(w, w) - w for part in parts) + w for w in (a, b)}
        moments = [slot for part in parts[::order] for slot in part if slot.owner is a]
        return sg.compile([], [], updates=updates, backend="numpy"), moments

    step, _ = program(1)
    step()
    step.save_state(path)
    resumed, moments = program(-1)
    resumed.load_state(path)
    assert [moment.value.item() for moment in moments] == [1, 10]
