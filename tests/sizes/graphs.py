"""Seeded random steps with named sizes, run at random sequences of sizes beside the oracle.

python -m tests.sizes.graphs --backend native --count 300
"""

import argparse
import functools
import math
import random
import sys
import traceback

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ir.sizes import evaluate
from staticgraph.passes.verify import verify
from tests.passes.fusing_backend import compile_on
from tests.passes.graph_builder import BINARY, DOUBLED, UNARY
from tests.random_graphs import _compare, _noisy_results, _to_host

WIDTHS = (1, 3, 4, 8, 16, 17, 24, 32, 40, 64, 80)


class SizedCase:
    """On sequences, on images or on the nodes of a graph."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        sg.seed(seed)
        self.dtype = np.dtype("float64" if self.chance(0.2) else "float32")
        self.inputs, self.bounds, self.parameters, self.updates = [], {}, [], {}
        kind = seed % 3
        if kind == 0:
            self.highest = {"batch": 9, "time": self.pick((12, 70, 150))}
            shape = ("batch", "time", self.pick(WIDTHS))
            moves = [self.attend, self.attend, self.recur, self.mix_steps, self.shift, self.positions, self.along_time]
        elif kind == 1:
            self.highest = {"batch": 9, "height": 40, "width": 40}
            sides = self.pick((("height", "width"), ("height", "width"), (9, 12), ("height", 6), ("width",)))
            shape = ("batch", self.pick((3, 4, 8, 16)), *sides)
            moves = [self.convolve, self.convolve, self.convolve, self.pool, self.batch_norm, self.upsample]
        else:
            self.highest = {"nodes": self.pick((40, 700)), "edges": 900}
            shape = ("nodes", self.pick(WIDTHS))
            moves = [self.pass_messages, self.pass_messages, self.batch_norm, self.gram, self.rank]
        moves += [self.unary, self.residual, self.reduce] + [self.linear, self.linear, self.layer_norm] * (kind != 1)
        self.values = [self.input(shape)]
        for _ in range(self.random.randint(2, 6)):
            self.values.append(self.pick(moves)(self.values[-1]))
        self.outputs = [self.values[-1], *(self.pick(self.values) for _ in range(self.random.randrange(2)))]
        if self.chance(0.65):
            self.train()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, items):
        return self.random.choice(items)

    def input(self, shape, bound=None):
        x = sg.input(f"x{len(self.inputs)}", shape, self.dtype if bound is None else "int32")
        self.inputs.append(x)
        self.bounds[x] = bound
        return x

    def weight(self, shape, fan_in=1):
        self.parameters.append(sg.parameter(np.asarray(self.numbers.normal(0, fan_in**-0.5, shape), self.dtype)))
        return self.parameters[-1]

    def sizes(self, names, near=None):
        """Often in the ranges of the sizes before, so that their plan is used again."""
        if near is None:
            return {name: self.random.randint(1, self.highest[name]) for name in names}
        tops = {name: 1 << (size - 1).bit_length() for name, size in near.items()}
        return {name: self.random.randint(top // 2 + 1, top) for name, top in tops.items()}

    def feed(self, sizes):
        arrays = []
        for x, bound in self.bounds.items():
            shape = [evaluate(size, sizes) for size in x.shape]
            if bound is None:
                arrays.append(self.numbers.normal(size=shape).astype(self.dtype))
            else:
                arrays.append(self.numbers.integers(0, evaluate(bound, sizes), shape, "int32"))
        return arrays

    def unary(self, x):
        return DOUBLED(x) if self.chance(0.1) else self.pick(UNARY)(x)

    def residual(self, x):
        return self.pick(BINARY)(x, self.pick([value for value in self.values if value.shape == x.shape]))

    def reduce(self, x):
        axes = tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))))
        if self.chance(0.4):
            return self.pick((F.softmax, F.log_softmax))(x, axes[0])
        return x - self.pick((F.mean, F.mean, F.max))(x, axes, keepdims=True)

    def linear(self, x):
        width = self.pick(WIDTHS)
        return F.linear(x, self.weight((width, x.shape[-1]), x.shape[-1]), self.weight((width,)), x.ndim - 1)

    def layer_norm(self, x):
        rows = F.reshape(x, (-1, x.shape[-1]))
        gamma, beta = self.weight(x.shape[-1:]), self.weight(x.shape[-1:])
        return F.reshape(F.layer_normalization(rows, gamma, beta, eps=0.1), x.shape)

    def batch_norm(self, x):
        gamma, beta = self.weight(x.shape[1:2]), self.weight(x.shape[1:2])
        mean, var = (sg.state(np.full(x.shape[1], value, self.dtype)) for value in (0.1, 0.8))
        if self.chance(0.4):
            return F.fixed_batch_normalization(x, gamma, beta, mean, var)
        return F.batch_normalization(x, gamma, beta, eps=0.1, running_mean=mean, running_var=var)

    def attend(self, x):
        heads, width = self.pick((1, 2, 3)), self.pick((4, 16, 20))
        q, k, v = (
            F.linear(x, self.weight((heads * width, x.shape[-1]), x.shape[-1]), None, 2)
            .reshape(*x.shape[:2], heads, width)
            .transpose(0, 2, 1, 3)
            for _ in range(3)
        )
        if self.chance(0.4):
            y = F.softmax(F.matmul(q, k, transb=True) * 0.25, 3) @ v
        else:
            mask = (x[:, :, 0] > -1).reshape(x.shape[0], 1, 1, x.shape[1]) if self.chance(0.4) else None
            y = F.scaled_dot_product_attention(q, k, v, mask=mask, causal=self.chance(0.5))
        return y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], heads * width)

    def recur(self, x):
        width = x.shape[-1]
        w = self.weight((width, width), 2 * width)
        _, ys = sg.scan(lambda h, row: (F.tanh(F.linear(h, w) + row),) * 2, x[:, 0] * 0.5, x.transpose(1, 0, 2))
        return ys.transpose(1, 0, 2)

    def mix_steps(self, x):
        return F.tanh(F.matmul(x, x, transb=True) * (1 / x.shape[-1])) @ x / x.shape[1]

    def shift(self, x):
        kind = self.random.randrange(4)
        if kind == 0:
            return F.concat([x[:, -1:] * 0.5, x[:, :-1]], 1)
        if kind == 1:
            return x[:, :: self.pick((2, 3, -1))]
        return F.pad(x, [(0, 0), (2, 1), (0, 0)]) if kind == 2 else F.cumsum(x, 1) / x.shape[1]

    def positions(self, x):
        steps = F.arange(x.shape[1], dtype=self.dtype).reshape(-1, 1)
        return x + (
            F.sin(steps * self.weight(x.shape[-1:])) if self.chance(0.5) else self.weight((300, 1))[: x.shape[1]]
        )

    def along_time(self, x):
        return self.convolve(x.transpose(0, 2, 1)).transpose(0, 2, 1)

    def convolve(self, x):
        channels, side = x.shape[1], self.pick((1, 3, 3, 3, 5))
        groups = channels if self.chance(0.2) else 1
        out, stride = channels if groups > 1 else self.pick((4, 8, 16, 24)), self.pick((1, 1, 1, 2))
        kernel = (side,) * (x.ndim - 2)
        fan_in = channels // groups * math.prod(kernel)
        if self.chance(0.1):
            w = self.weight((channels, out // groups, *kernel), fan_in)
            return F.deconvolution_nd(x, w, None, stride, side // 2, groups=groups)
        w, dilate = self.weight((out, channels // groups, *kernel), fan_in), self.pick((1, 1, 1, 2))
        return F.convolution_nd(x, w, self.weight((out,)), stride, dilate * (side // 2), False, dilate, groups)

    def pool(self, x):
        if self.chance(0.5):
            return F.max_pooling_nd(x, *self.pick(((3, 2, 1), (2, 2, 0))), cover_all=self.chance(0.5))
        return F.average_pooling_nd(x, 3, self.pick((1, 2)), 1)

    def upsample(self, x):
        return F.repeat(x, 2, x.ndim - 1)

    def pass_messages(self, x):
        source, target = (self.input(("edges",), bound=x.shape[0]) for _ in range(2))
        return F.scatter_add(x * 0.5, target, F.tanh(x[source]) * 0.125)

    def gram(self, x):
        return x @ F.tanh(x.T @ x / x.shape[0]) * (1 / x.shape[1])

    def rank(self, x):
        return F.sort(x, self.random.randrange(2))

    def train(self):
        loss = sum(F.mean(F.sin(y)) for y in self.outputs) * 10
        self.outputs = [loss, *(g for g in sg.grad(loss, self.inputs[:1]) if g is not None)]
        for parameter, gradient in zip(self.parameters, sg.grad(loss, self.parameters)):
            if gradient is not None and self.chance(0.8):
                self.updates[parameter] = parameter - 0.25 * gradient * F.rsqrt(gradient * gradient + 1)


def check_sized_graph(seed, backend, calls=8):
    """Raise unless graph ``seed`` agrees with the oracle at each size, and its program passes the verifier there."""
    case, twin = SizedCase(seed), SizedCase(seed)
    options = {"threads": 1 + seed // 3 % 3}
    if seed % 5 == 4:
        probe = compile_on(backend, case.inputs, case.outputs, updates=case.updates, **options)
        largest = probe.plan(**{name: case.highest[name] for name in probe.step.size_names})
        options["memory_limit"] = largest.peak_bytes - largest.arena_bytes // 4
    function = compile_on(backend, case.inputs, case.outputs, updates=case.updates, **options)
    oracle = sg.compile(twin.inputs, twin.outputs, updates=twin.updates, backend="numpy", optimize=False)
    updated = dict(zip(function.step.updates, oracle.step.updates, strict=True))
    sizes = None
    for call in range(calls):
        near = case.highest if seed % 5 == 4 and not call else sizes if call % 4 else None
        sizes = case.sizes(function.step.size_names, near and {name: near[name] for name in function.step.size_names})
        if call == calls // 2 and case.parameters:
            case.parameters[0].value = twin.parameters[0].value = twin.parameters[0].value * -0.5
        for ours, theirs in updated.items():  # So that rounding does not pile up from call to call.
            theirs.value = ours.value
        arrays, before = case.feed(sizes), {variable: variable.value for variable in oracle.state.values()}
        try:
            oracle.plan(**sizes)
            plan = function.plan(**sizes)
        except (sg.ShapeError, sg.BoundsError) as refusal:
            np.testing.assert_raises(type(refusal), oracle, *arrays)
            np.testing.assert_raises(type(refusal), function, *arrays)
            continue
        except sg.MemoryLimitError as refusal:
            assert refusal.required_bytes > options["memory_limit"]
            continue
        verify(plan.program)
        assert plan.peak_bytes <= options.get("memory_limit", math.inf)
        function._backend.executor.arena[...] = 0xFF
        expected = [*oracle(*arrays), *(variable.value for variable in updated.values())]
        got = [*map(_to_host, function(*arrays)), *(variable.value for variable in updated)]
        try:
            _compare(got, expected, case.dtype, functools.partial(_noisy_results, oracle, before, arrays, case.dtype))
        except AssertionError as error:
            raise AssertionError(f"at {sizes}: {error}") from None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="native", choices=("native", "numpy", "fusing"))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    failed = 0
    for seed in range(options.first, options.first + options.count):
        try:
            check_sized_graph(seed, options.backend)
        except Exception:
            failed += 1
            print(f"seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{options.count} graphs on {options.backend}: {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
