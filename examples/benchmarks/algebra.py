"""Linear algebra and spectra beside PyTorch: single functions, a Gaussian process and a log-mel front end."""

import math
from functools import partial

import numpy as np
import torch

import staticgraph as sg
import staticgraph.functions as F

from .harness import KEEP_HEAP, Child, burst, chosen, empty_caches, take_turns, timed

RNG = np.random.default_rng(0)
NAME_WIDTH = 35
POINTS, FEATURES = 400, 4
RATE, N_FFT, HOP, MELS = 16_000, 400, 160, 80


def normal(*shape):
    return RNG.standard_normal(shape)


def linalg_cases():
    """Each name with our function, PyTorch's and the operands."""
    for stack, size in (((), 8), ((10_000,), 3), ((10_000,), 10), ((64,), 64), ((), 400), ((), 1000), ((), 1024)):
        label = "x".join(map(str, (*stack, size, size)))
        noise = normal(*stack, size, size) / (4 * size)
        positive = np.eye(size) + noise + noise.swapaxes(-2, -1)
        shuffled = RNG.permutation(positive, axis=-2)
        yield f"cholesky {label}", F.cholesky, torch.linalg.cholesky, positive
        yield f"det {label}", F.det, torch.linalg.det, shuffled
        yield f"inv {label}", F.inv, torch.linalg.inv, shuffled
        for columns in (1, size):
            b = normal(*stack, size, columns)
            yield f"solve {label} by {columns}", F.solve, torch.linalg.solve, shuffled, b
            theirs = partial(torch.linalg.solve_triangular, upper=False)
            yield f"solve_triangular {label} by {columns}", F.solve_triangular, theirs, np.tril(positive), b


def spectrum_cases():
    for shape in (
        (1, 256),
        (1, 16_000),
        (1000, 400),
        (1000, 1009),
        (1000, 1024),
        (32, 16_384),
        (1, 65_537),
        (1, 2**20),
    ):
        label, length = "x".join(map(str, shape)), shape[-1]
        yield f"fft {label}", lambda *xs: F.fft(xs), torch.fft.fft, normal(*shape) + 1j * normal(*shape)
        yield f"rfft {label}", F.rfft, torch.fft.rfft, normal(*shape)
        yield (
            f"irfft {label}",
            lambda *xs, n=length: F.irfft(xs, n),
            partial(torch.fft.irfft, n=length),
            np.fft.rfft(normal(*shape)),
        )
    for shape, n_fft, hop in (((1, RATE), N_FFT, HOP), ((16, 4 * RATE), N_FFT, HOP), ((16, 4 * RATE), 2048, 512)):
        yield (
            f"stft {shape[0]}x{shape[1]} by {n_fft}",
            lambda x, n_fft=n_fft, hop=hop: F.stft(x, n_fft, hop, window=np.hanning(n_fft)),
            partial(their_stft, hop=hop, window=torch.tensor(np.hanning(n_fft), dtype=torch.float32)),
            normal(*shape),
        )


def their_stft(x, hop, window):
    return torch.stft(x, len(window), hop, window=window.to(x.dtype), return_complex=True)


def gaussian_process():
    """The negative log marginal likelihood under a squared exponential kernel, from the logarithms of its settings."""
    x = normal(POINTS, FEATURES)
    distances = ((x[:, None] - x) ** 2).sum(2)
    y, unit = np.sin(x.sum(1, keepdims=True)), np.eye(POINTS)
    constant = POINTS / 2 * math.log(2 * math.pi)

    def ours(settings):
        d, targets, identity = (sg.constant(array.astype(settings.dtype)) for array in (distances, y, unit))
        length, signal, noise = F.exp(settings)
        factor = F.cholesky(signal * F.exp(d * (-0.5 / length**2)) + noise * identity)
        whitened = F.solve_triangular(factor, targets)
        return 0.5 * F.sum(whitened**2) + F.sum(F.log(F.diagonal(factor))) + constant

    known = {
        dtype: [torch.tensor(a, dtype=dtype) for a in (distances, y, unit)] for dtype in (torch.float, torch.double)
    }

    def theirs(settings):
        d, targets, identity = known[settings.dtype]
        length, signal, noise = settings.exp()
        factor = torch.linalg.cholesky(signal * torch.exp(d * (-0.5 / length**2)) + noise * identity)
        whitened = torch.linalg.solve_triangular(factor, targets, upper=False)
        return 0.5 * (whitened**2).sum() + factor.diagonal().log().sum() + constant

    yield f"gaussian_process {POINTS}", ours, theirs, np.log([1.5, 1, 0.1])


def mel_filters():
    mels = np.linspace(0, 2595 * np.log10(1 + RATE / 2 / 700), MELS + 2)
    edges, bins = 700 * (10 ** (mels / 2595) - 1), np.fft.rfftfreq(N_FFT, 1 / RATE)
    return np.array([np.interp(bins, edges[mel : mel + 3], [0, 1, 0]) for mel in range(MELS)])


def log_mel():
    filters, window = mel_filters(), np.hanning(N_FFT + 1)[:-1]
    their_filters, their_window = (torch.tensor(array, dtype=torch.float32) for array in (filters, window))

    def ours(x):
        real, imaginary = F.stft(x, N_FFT, HOP, window=window)
        return F.log(F.matmul(filters.astype(x.dtype), real**2 + imaginary**2) + 1e-6)

    def theirs(x):
        spectrum = their_stft(x, HOP, their_window)
        return torch.log(their_filters.to(x.dtype) @ (spectrum.real**2 + spectrum.imag**2) + 1e-6)

    for clips, seconds in ((1, 1), (1, 30), (32, 1)):
        yield f"log_mel {clips} of {seconds} s", ours, theirs, normal(clips, seconds * RATE)


def parts(arrays):
    """Each complex array as two real ones."""
    return [part.copy() for x in arrays for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]


def contenders(ours, theirs, arrays, with_gradient):
    """Two calls that give the same. With the gradient, they give only that."""
    given = parts(arrays)
    tensors = [torch.from_numpy(array).requires_grad_(with_gradient) for array in arrays]
    xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(given)]
    ys = ours(*xs)
    if not with_gradient:
        return partial(sg.compile(xs, ys, backend="native"), *given), lambda: [theirs(*tensors)]
    seed = torch.randn_like(theirs(*tensors)).contiguous()
    seeds = parts([seed.numpy()])
    gys = [sg.input(f"gy{place}", array.shape, array.dtype) for place, array in enumerate(seeds)]
    function = sg.compile([*xs, *gys], sg.grad(ys if isinstance(ys, tuple) else [ys], xs, gys), backend="native")
    return partial(function, *given, *seeds), lambda: torch.autograd.grad(theirs(*tensors), tensors, seed)


def check(name, results, tensors):
    expected = parts([tensor.resolve_conj().numpy() for tensor in tensors])
    for got, wanted in zip([results] if isinstance(results, np.ndarray) else results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3 * abs(wanted).max(), err_msg=name)


def fastest(call):
    return min(burst(call, 0.005) for _ in range(3))


def rows(names, rounds, dtype):
    families = {}
    for case in (*gaussian_process(), *log_mel(), *linalg_cases(), *spectrum_cases()):
        families.setdefault(case[0].split()[0], []).append(case)
    for family in chosen(families, names).values():
        for name, ours, theirs, *arrays in family:
            arrays = [x.astype(np.result_type(dtype, 1j) if np.iscomplexobj(x) else dtype) for x in arrays]
            row = {"function".ljust(NAME_WIDTH): name}
            for label, with_gradient in (("forward", False), ("gradient", True)):
                calls = contenders(ours, theirs, arrays, with_gradient)
                first = timed(calls[0])
                check(name, calls[0](), calls[1]())
                our_time, their_time = map(min, take_turns([partial(fastest, call) for call in calls], rounds, 0.02))
                row[f"{label} ms"] = f"{our_time * 1e3:.3f}"
                row[f"{label}, multiple"] = f"{our_time / their_time:.2f}"
                row[f"{label}, first call s"] = f"{first:.1f}"
            yield row


def algebra(*names, rounds=5, dtype="float32"):
    """Times whole calls, forward and with the gradient, as multiples of PyTorch's time. Each is the fastest round.

    The cache starts empty, so the first call of the first row includes all that it compiles.
    """
    with empty_caches(), Child(rows, names, rounds, dtype, env=KEEP_HEAP) as child:
        yield from child
