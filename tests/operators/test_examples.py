"""The examples in docstrings."""

import doctest

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F

DOCUMENTED = {name: getattr(module, name) for module in (F, sg.random) for name in module.__all__} | {
    name: getattr(sg, name)
    for name in "CustomOp check_gradients cond grad hessian hvp jacobian jvp scan vmap while_loop".split()
}


def run(y):
    result = sg.compile([], y, backend="numpy")()
    return (result.astype(float).round(3) if result.dtype.kind == "f" else result).tolist()


@pytest.mark.parametrize("name", DOCUMENTED)
def test_example_runs(name):
    names = {"np": np, "sg": sg, "F": F, "run": run, name: DOCUMENTED[name]}
    example = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
