"""Seeded random loops, each of which can be built in the graph or unrolled in Python."""

import random

import numpy as np

import staticgraph as sg
import staticgraph.functions as F


class InGraph:
    scan, while_loop, cond = map(staticmethod, (sg.scan, sg.while_loop, sg.cond))


class Unrolled:
    """The same calls without the operator under test. Carries and rows are flat tuples."""

    @staticmethod
    def scan(body, carry, xs=None, *, length=None, reverse=False):
        ys = {}
        for row in range(xs[0].shape[0] if xs else length)[:: -1 if reverse else 1]:
            carry, ys[row] = body(carry, xs and tuple(x[row] for x in xs))
        return carry, tuple(F.stack(parts) for parts in zip(*(ys[row] for row in sorted(ys))))

    @staticmethod
    def while_loop(condition, body, carry, *, max_steps):
        running = sg.constant(True)
        for _ in range(max_steps):
            running = running & condition(carry)
            carry = tuple(F.where(running, new, old) for new, old in zip(body(carry), carry))
        return carry

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return F.where(predicate, if_true(*operands), if_false(*operands))


class RandomLoop:
    """``outputs`` are a scan's results, and their first and second derivatives. All values are (batch, width)."""

    def __init__(self, seed, loops, dtype="float64", named=False):
        dice, rng = random.Random(seed), np.random.default_rng(seed)
        self.loops, self.dtype = loops, dtype
        steps, batch, width = dice.choice([1, 2, 5, 7]), dice.choice([1, 4, 5]), dice.choice([3, 6, 35])
        time, rows = ("time", "batch") if named else (steps, batch)
        shapes = {
            "xs": ((time, rows, width), (steps, batch, width)),
            "start": ((rows, width), (batch, width)),
            "context": ((rows, width), (batch, width)),
            "w": ((width, width),) * 2,
            "b": ((width,),) * 2,
            "table": ((4, width),) * 2,
        }
        self.floats = [sg.input(name, shape, dtype) for name, (shape, _) in shapes.items()]
        xs, start, self.context, self.w, self.b, self.table = self.floats
        self.w = self.w * width**-0.5
        ids = sg.input("ids", (time, rows), "int32")
        self.inputs = [*self.floats, ids]
        self.arrays = [rng.normal(size=shape).astype(dtype) for _, shape in shapes.values()]
        self.arrays.append(rng.integers(0, 4, (steps, batch)).astype("i4"))
        body_seed = dice.random()

        def body(carry, row):
            own = random.Random(body_seed)
            looked_up = [F.embed_id(row[1], self.table)] * (own.random() < 0.3)
            values = self.grow(own, [self.context, *looked_up, row[0], *carry], own.randint(2, 6), depth=2)
            return (F.tanh(values[-1] + carry[0]), own.choice(values)), (own.choice(values), values[-1])

        last, ys = loops.scan(body, (start, start * 0.5), (xs, ids), reverse=dice.random() < 0.3)
        results = dice.sample([*last, *ys], dice.randint(1, 4))
        first = self.gradients(sum(F.sum(F.sin(y)) for y in results))
        self.outputs = [*results, *first, *self.gradients(sum(F.sum(g * g) for g in first))]

    def gradients(self, loss):
        return [x * 0 if g is None else g for x, g in zip(self.floats, sg.grad(loss, self.floats))]

    def grow(self, dice, values, count, depth):
        values = list(values)
        for _ in range(count):
            a, b = values[-1] if dice.random() < 0.5 else dice.choice(values), dice.choice(values)
            nested = depth and dice.random() < 0.2
            values.append(self.nested(dice, a, b, depth - 1) if nested else dice.choice(self.moves())(a, b))
        return values

    def moves(self):
        return [
            lambda a, b: F.tanh(F.linear(a, self.w, self.b)),
            lambda a, b: a @ self.w + b,
            lambda a, b: F.sigmoid(a) * b,
            lambda a, b: a - b * F.sin(self.b),
            lambda a, b: F.softmax(a) + b,
            lambda a, b: F.concat([a[:, 1:], b[:, :1]], 1),
            lambda a, b: F.tanh(a.T * 0.5).T + F.stop_gradient(b),
            lambda a, b: a + F.mean(b, 0),  # The rows of the batch meet.
        ]

    def nested(self, dice, a, b, depth):
        seed, loops = dice.random(), self.loops

        def inner(x, salt=0):
            return F.tanh(self.grow(random.Random(seed + salt), [b, x], 2, depth)[-1])

        kind = dice.choice(["scan", "while", "cond"])
        if kind == "scan":
            (last,), (ys,) = loops.scan(lambda c, _: ((inner(c[0]),), (c[0],)), (a,), length=2)
            return last + F.mean(ys, 0)
        if kind == "cond":
            return loops.cond(F.sum(a) > 0, inner, lambda x: inner(x, 1), a)
        fuel = F.sin(F.sum(a)) * 2 + 1
        return loops.while_loop(lambda c: c[1] > 0, lambda c: (inner(c[0]), c[1] - 1), (a, fuel), max_steps=2)[0]


def expected(seed, dtype="float64"):
    case = RandomLoop(seed, Unrolled, dtype)
    return sg.compile(case.inputs, case.outputs, backend="numpy", optimize=False)(*case.arrays)


def assert_agree(got, wanted, tolerance=1e-9):
    for place, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        ours = ours.get() if hasattr(ours, "get") else ours
        scale = max(1.0, np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True, err_msg=f"result {place}")
