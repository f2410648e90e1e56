import itertools
import operator
import random

import pytest

from staticgraph.ir.extents import NeedsExactSizes, SamplesChanged, SizeRange, Values, maximum, minimum

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]


def computation(seed, *sizes):
    """Random arithmetic with branches, which Python's own ints can run too."""
    rng, values = random.Random(seed), [*sizes, 1, 2, 3, 16]
    for _ in range(30):
        a, b, operation = rng.choice(values), rng.choice(values), rng.choice(OPERATIONS)
        if rng.random() < 0.1 and a < b:
            a, b = b, a
        if operation in (operator.floordiv, operator.mod):
            b = maximum(b, 1)
        values.append(operation(a, b) % 1009)
    return values


@pytest.mark.parametrize("seed", range(20))
def test_the_formulas_give_what_ints_give_wherever_the_guards_hold(seed):
    """The range has more sizes than samples, so some pass the samples and fail a guard."""
    size_range = SizeRange({"a": 70 + seed, "b": 100 - seed}, ((65, 128), (65, 128)))
    while True:
        try:
            extents = computation(seed, *size_range.start().values())
            break
        except SamplesChanged:
            continue
    assert size_range.formulas.evaluate([70 + seed, 100 - seed]) is not None
    for sizes in itertools.product(range(62, 132, 3), repeat=2):
        if (by_slot := size_range.formulas.evaluate(sizes)) is not None:
            assert min(sizes) >= 65 and max(sizes) <= 128
            assert list(map(Values(by_slot), extents)) == computation(seed, *sizes)


def test_code_that_needs_the_number_ends_the_attempt():
    (size,) = SizeRange({"a": 6}, ((5, 8),)).start().values()
    assert size * 4 // 2 is size + size and size - size == 0
    with pytest.raises(NeedsExactSizes):
        range(size)
