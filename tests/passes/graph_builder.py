"""Builds one random training step from a seed. ``tests.random_graphs`` runs it."""

import math
import random

import numpy as np

import staticgraph as sg
import staticgraph.functions as F

MOST_ELEMENTS = 150_000
SMALL_SIZES = (1, 2, 3, 3, 4, 4, 5, 6, 7)
LARGE_SIZES = (1, 3, 8, 9, 16, 16, 17, 24, 32, 33)

UNARY = (
    F.relu,
    F.relu,
    F.tanh,
    F.sigmoid,
    F.softplus,
    F.gelu,
    F.leaky_relu,
    F.sin,
    F.stop_gradient,
    lambda x: -x,
    lambda x: abs(x) * 1.0,
    lambda x: x * 0.5 + 0.25,
    lambda x: F.tanh(x) ** 2,
    lambda x: F.exp(-x * x),
    lambda x: F.log(x * x + 1),
    lambda x: F.rsqrt(x * x + 1),
    lambda x: F.clip(x, -0.7, 0.9),
    lambda x: F.dropout(x, 0.3),
    lambda x: x + F.cast(x > 0.1, x.dtype),
)
BINARY = (
    F.add,
    F.add,
    F.subtract,
    F.maximum,
    lambda a, b: a * F.tanh(b),
    lambda a, b: a * b * 0.5,
    lambda a, b: a / (b * b + 1),
    lambda a, b: F.where(a < b + 0.125, a, b * 0.5),
)
DOUBLED = sg.CustomOp(lambda x: x * 2, gradient=lambda gy, y, x: gy * 2, name="doubled")


class Case:
    """The same seed gives the same graph and values, on variables of its own."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        sg.seed(seed)
        self.dtype = np.dtype("float64" if self.chance(0.3) else "float32")
        self.sizes = LARGE_SIZES if self.chance(0.3) else SMALL_SIZES
        self.inputs, self.bounds, self.parameters, self.updates = [], {}, [], {}
        self.moves = [self.unary, self.binary, self.binary, self.view, self.view, self.join, self.reduce, self.matmul]
        self.moves += [self.convolve, self.block, self.pool, self.normalize, self.rare]
        if self.chance(0.15):
            self.moves += [self.long_chain, self.unrolled]
        if self.chance(0.3):  # Many of one kind meet the rules that only apply to neighbours.
            self.moves += [self.pick(self.moves)] * 10
        self.values = [self.input(self.shape(self.pick((2, 3, 4, 4, 4, 5))))]
        for _ in range(self.random.randint(2, 14)):
            y = self.pick(self.moves)(self.values[-1] if self.chance(0.7) else self.pick(self.values))
            if y is not None and y.size <= MOST_ELEMENTS:
                self.values.append(y)
        self.outputs = [self.values[-1], *(self.pick(self.values) for _ in range(self.random.randrange(3)))]
        if self.chance(0.75):
            self.train()
        if self.chance(0.5):
            self.carry_state()
        if self.chance(0.15):
            x = self.values[0]
            odd = (x, x.T, x > 0, F.argmax(x, 0), F.cast(x * 4, "int32"), sg.constant(2.0), *self.parameters[:1])
            self.outputs += [self.pick(odd), self.pick(self.outputs)]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, items):
        return self.random.choice(items)

    def shape(self, ndim):
        shape = [self.pick(self.sizes) for _ in range(ndim)]
        while math.prod(shape) > MOST_ELEMENTS // 3:
            shape[self.random.randrange(ndim)] = self.pick((2, 4, 8))
        return tuple(shape)

    def array(self, shape, scale=1.0):
        return np.asarray(self.numbers.normal(0, scale, shape), self.dtype)

    def input(self, shape, bound=None):
        x = sg.input(f"x{len(self.inputs)}", shape, self.dtype if bound is None else "int32")
        self.inputs.append(x)
        self.bounds[x] = bound
        return x

    def feed(self):
        """New arguments for one call."""
        return [
            self.array(x.shape) if bound is None else self.numbers.integers(0, bound, x.shape, "int32")
            for x, bound in self.bounds.items()
        ]

    def weight(self, shape, fan_in=1):
        shared = [parameter for parameter in self.parameters if parameter.shape == tuple(shape)]
        if shared and self.chance(0.4):
            return self.pick(shared)
        if self.chance(0.1):
            return sg.constant(self.array(shape, fan_in**-0.5))
        self.parameters.append(sg.parameter(self.array(shape, fan_in**-0.5)))
        return self.parameters[-1]

    def like(self, shape):
        """Most often a value that is already in the graph."""
        same = [value for value in self.values if value.shape == shape]
        if same and self.chance(0.75):
            return self.pick(same)
        others = [value for value in self.values if value.size == math.prod(shape)]
        if others and self.chance(0.5):
            return F.reshape(self.pick(others), shape)
        return self.input(shape) if self.chance(0.4) else self.weight(shape)

    def axes(self, x):
        return tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(min(1, x.ndim), x.ndim))))

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        shape = x.shape if self.chance(0.6) else tuple(size if self.chance(0.5) else 1 for size in x.shape)
        operands = [x, self.like(shape[self.pick((0, 0, 0, 1)) :])]
        self.random.shuffle(operands)
        return self.pick(BINARY)(*operands)

    def view(self, x):
        kind = self.random.randrange(7)
        if kind == 0 or x.ndim == 0:
            return F.broadcast_to(x, (self.pick((1, 2, 3)), *x.shape)) if x.ndim < 5 else None
        if kind == 1:
            return F.transpose(x, self.random.sample(range(x.ndim), x.ndim))
        if kind == 2:
            cut = self.random.randrange(x.ndim)
            merged = (*x.shape[:cut], -1, *x.shape[cut + 2 :])
            return F.reshape(x, self.pick((merged, x.shape[::-1], (x.shape[0], -1))))
        if kind == 3:
            return F.flip(x, self.axes(x))
        if kind == 4:
            return F.pad(x, [(self.pick((0, 0, 1)), self.pick((0, 0, 2))) for _ in x.shape], constant_values=0.5)
        if kind == 5:
            step = self.pick((0, 1, 2)) if x.size > 6 else 0
            return F.as_strided(F.reshape(x, (-1,)) * 2, (2, max(1, x.size // 3)), (step, 1), 0)
        spans = (slice(self.random.randrange(size), None, self.pick((1, 1, 2, -1))) for size in x.shape)
        return x[tuple(span if self.chance(0.4) else slice(None) for span in spans)]

    def join(self, x):
        if x.ndim == 0:
            return F.stack([x, self.like(())])
        axis = self.random.randrange(x.ndim)
        if x.shape[axis] > 1 and self.chance(0.3):
            parts = F.split_axis(x, [self.random.randrange(1, x.shape[axis])], axis)
            return F.concat([self.unary(part) if self.chance(0.7) else part for part in reversed(parts)], axis)
        parts = [x, *(self.like(x.shape) for _ in range(self.pick((1, 1, 2))))]
        parts = [self.unary(part) if self.chance(0.4) else part for part in parts]
        return (F.stack if x.ndim < 4 and self.chance(0.3) else F.concat)(parts, axis)

    def reduce(self, x):
        if x.ndim == 0:
            return None
        axes, kind = self.axes(x), self.random.randrange(5)
        if kind == 0:
            return self.pick((F.softmax, F.log_softmax))(x, self.pick(axes))
        if kind == 1:
            return F.logsumexp(x, axes)
        reduction = self.pick((F.mean, F.mean, F.max, F.min))
        if kind == 2:
            return reduction(x, axes)
        siblings = reduction(x, axes, keepdims=True) + F.mean(self.unary(x), axes, keepdims=True)
        return siblings if kind == 3 else x - siblings

    def matmul(self, x):
        if x.ndim < 2:
            return F.matmul(x, self.weight((x.size, 3), x.size)) if x.ndim else None
        width, kind = self.pick(self.sizes), self.random.randrange(4)
        if kind == 0:
            return F.matmul(x, self.like(x.shape), transb=True) * (1 / x.shape[-1])
        if kind == 1:
            return F.matmul(x, self.weight((x.shape[-2], width), x.shape[-2]), transa=True)
        batch_axes = self.random.randrange(1, x.ndim)
        depth = math.prod(x.shape[batch_axes:])
        return F.linear(x, self.weight((width, depth), depth), self.weight((width,)), batch_axes)

    def image(self, x):
        return x if x.ndim >= 3 else F.reshape(x, (1, -1, 1, 1) if x.ndim < 2 else (x.shape[0], 1, 1, -1))

    def window(self, x):
        """A kernel, stride and padding that leave at least one position."""
        if self.chance(0.5):
            return (3,) * (x.ndim - 2), self.pick((1, 1, 1, 2)), 1
        kernel = tuple(min(size, self.pick((1, 2, 3, 5 if x.ndim < 5 else 2))) for size in x.shape[2:])
        return kernel, self.pick((1, 1, 2, 3)), tuple(self.random.randrange(size) for size in kernel)

    def convolve(self, x):
        x = self.image(x)
        channels, (kernel, stride, pad) = x.shape[1], self.window(x)
        if channels > 128:
            return None
        groups = self.pick([1, 1, 1, *(count for count in (2, 3, 4, channels) if channels % count == 0)])
        out = channels if self.chance(0.4) else groups * self.pick((1, 2, 4) if groups > 1 else self.sizes)
        fan_in, bias = channels // groups * math.prod(kernel), self.weight((out,)) if self.chance(0.5) else None
        if self.chance(0.25):
            w = self.weight((channels, out // groups, *kernel), fan_in)
            return F.deconvolution_nd(x, w, bias, stride, pad if min(x.shape[2:]) > 4 else 0, groups=groups)
        w = self.weight((out, channels // groups, *kernel), fan_in)
        dilate = self.pick((1, 1, 2)) if min(x.shape[2:]) >= 2 * max(kernel) else 1
        return F.convolution_nd(x, w, bias, stride, pad, self.chance(0.2), dilate, groups)

    def block(self, x):
        """A layer of a residual network."""
        y = self.convolve(x)
        if y is None or y.size > MOST_ELEMENTS:
            return None
        y = self.normalize(y) if self.chance(0.7) else y
        y = F.relu(y + x if y.shape == x.shape else y)
        return self.pool(y) if self.chance(0.3) else y

    def pool(self, x):
        x = self.image(x)
        kernel, stride, pad = self.window(x)
        if self.chance(0.4):
            kernel, stride, pad = tuple(min(2, size) for size in x.shape[2:]), None, 0
        if self.chance(0.7):
            return F.max_pooling_nd(x, kernel, stride, pad, cover_all=stride is None)
        return (F.im2col if x.ndim == 4 and self.chance(0.4) else F.average_pooling_nd)(x, kernel, stride or 1, pad)

    def normalize(self, x):
        if x.ndim < 2:
            return x
        if self.chance(0.2):
            return F.layer_normalization(x, self.weight(x.shape[-1:]), self.weight(x.shape[-1:]), eps=0.1)
        shape = x.shape[1:2]
        gamma, beta = self.weight(shape), self.weight(shape)
        mean, var = sg.state(self.array(shape)), sg.state(abs(self.array(shape)) + 0.5)
        if self.chance(0.35):
            return F.fixed_batch_normalization(x, gamma, beta, mean, var)
        return F.batch_normalization(x, gamma, beta, eps=0.1, running_mean=mean, running_var=var)

    def rare(self, x):
        kind = self.random.randrange(6)
        if kind == 0 or x.ndim == 0:
            return DOUBLED(x)
        if kind == 1:
            return x[self.input((self.pick(self.sizes),), bound=x.shape[0])]
        if kind == 2 and x.ndim == 2:
            return F.embed_id(self.input((3, self.pick(self.sizes)), bound=x.shape[0]), x)
        if kind == 3 and x.ndim >= 2:
            labels = self.input(x.shape[:1] + x.shape[2:], bound=x.shape[1])
            return F.softmax_cross_entropy(x, labels, reduce=self.pick(("mean", "no")))
        if x.ndim == 4 and x.size < 20_000:
            kernel = tuple(min(size, self.pick((1, 2, 3))) for size in x.shape[2:])
            out = (self.pick((1, 3, 4)), *(size - k + 1 for size, k in zip(x.shape[2:], kernel)))
            w = self.weight((*out, x.shape[1], *kernel), x.shape[1] * math.prod(kernel))
            return F.local_convolution_2d(x, w, self.weight(out))
        if x.ndim < 2 or x.shape[1] > 128:
            return None
        x = F.reshape(x, (*x.shape[:2], -1))
        width, start = x.shape[1], self.like(x.shape[:2]) if self.chance(0.5) else None
        return self.pick(F.sru(x, self.weight((3 * width, width), width), self.weight((2 * width,)), start))

    def long_chain(self, x):
        """More than fits in one kernel."""
        recent = [x, self.like(x.shape)]
        for _ in range(self.random.randint(20, 50) if x.size < 5000 else 0):
            recent.append(self.pick((F.sin, F.leaky_relu))(recent[-1] * 0.5 + self.pick(recent) * 0.375))
        return recent[-1]

    def unrolled(self, x):
        """A loop over an axis, whose many results are joined and taken apart again."""
        if not 1 <= x.ndim <= 4 or x.size > 2000:
            return None
        rows, h = [], x[0]
        for time in range(self.pick((3, 18))):
            h = F.tanh(h * 0.5 + x[time % len(x)])
            rows.append(h)
        joined = F.concat([F.stack(rows), x[:0]], 0)
        return F.stack([F.sin(row) for row in joined][::-1], self.random.randrange(x.ndim))

    def score(self, ys):
        return sum(F.sum(F.sin(y) if self.chance(0.5) else y * self.array(y.shape)) * y.size**-0.25 for y in ys)

    def gradients(self, loss, xs):
        return {x: g for x, g in zip(xs, sg.grad(loss, xs)) if g is not None}

    def train(self):
        floats = [x for x in self.inputs if self.bounds[x] is None]
        loss = self.score(self.outputs)
        if self.chance(0.3):  # A penalty on gradients, which takes second derivatives.
            first = list(self.gradients(loss, floats + self.parameters).values())
            loss = loss + self.score(self.random.sample(first, min(2, len(first))))
        if self.chance(0.5):  # Returned values stay in memory, which hides faults of reuse.
            self.outputs = []
        self.outputs += [loss, *self.gradients(loss, floats[:1]).values()]
        grads = self.gradients(loss, self.parameters)
        for parameter, gradient in grads.items():
            kind = self.random.randrange(6)
            if kind == 0:
                self.outputs.append(gradient)
            if kind in (1, 2):
                velocity = sg.state(self.array(parameter.shape, 0.1))
                gradient = self.updates[velocity] = velocity * 0.5 + gradient
            if kind != 3:
                self.updates[parameter] = parameter - 0.25 * gradient * F.rsqrt(gradient * gradient + 1)

    def carry_state(self):
        """Updates that tempt a compiler to overwrite what is still needed."""
        x = self.pick(self.values)
        a, b = sg.state(self.array(x.shape)), sg.state(self.array(x.shape))
        mixed = a * 0.5 + x
        turned = F.reshape(a.T, a.shape)
        choices = (a, b, x, mixed, mixed, turned, F.flip(b, self.axes(b)) - a, a - F.mean(a), F.tanh(mixed) + b)
        self.updates[a], self.updates[b] = self.pick(choices), self.pick(choices)
        self.outputs += [self.pick(choices) for _ in range(self.random.randrange(3))]
        if self.chance(0.3):
            self.outputs.append(self.matmul(self.updates[a]) if a.ndim else a)
