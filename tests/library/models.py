"""The longer definitions, by brute force in NumPy."""

import itertools

import numpy as np
import scipy.linalg
from scipy import ndimage
from scipy.special import expit, log_softmax, logsumexp


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def group_normalization(x, groups, gamma, beta, eps=1e-5):
    unit = standardized(x.reshape(len(x), groups, -1), 2, eps).reshape(*x.shape[:2], -1)
    return (unit * gamma[:, None] + beta[:, None]).reshape(x.shape)


def batch_renormalization(x, gamma, beta, mean, var):
    factor = np.clip(np.sqrt((x.var(0) + 2e-5) / (var + 2e-5)), 1 / 1.5, 1.5)
    shift = np.clip((x.mean(0) - mean) / np.sqrt(var + 2e-5), -0.5, 0.5)
    return gamma * (standardized(x, 0, 2e-5) * factor + shift) + beta


def whitened(x, groups, eps):
    parts = np.split(x - x.mean(0), groups, 1)
    return np.hstack(
        [p @ np.linalg.inv(scipy.linalg.sqrtm(p.T @ p / len(p) + eps * np.eye(p.shape[1]))) for p in parts]
    )


def sampled(x, down, across, mode="grid-constant", order=1):
    """Each image of ``(n, c, h, w)`` at its own places."""
    each = zip(x, down, across)
    return np.array(
        [[ndimage.map_coordinates(plane, at, order=order, mode=mode) for plane in image] for image, *at in each]
    )


def resized(x, size, align_corners):
    places = (
        np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
        for old, new in zip(x.shape[2:], size)
    )
    down, across = np.meshgrid(*places, indexing="ij")
    return sampled(x, [down] * len(x), [across] * len(x), "nearest")


def deformable(x, offset, W):
    (rows, columns), taps = np.indices(offset.shape[2:]), list(np.ndindex(W.shape[2:]))
    parts = (
        np.einsum(
            "oc,nchw->nohw", W[:, :, i, j], sampled(x, rows + i + offset[:, len(taps) + k], columns + j + offset[:, k])
        )
        for k, (i, j) in enumerate(taps)
    )
    return sum(parts)


def roi_pooling(pool, x, rois, images, out, extra=0, empty=0):
    y = np.full((len(rois), x.shape[1], *out), float(empty))
    for k, box in enumerate(np.rint(rois).astype(int)):
        for place in np.ndindex(*out):
            steps = np.maximum(box[2:] - box[:2] + extra, 1) / out
            low, high = (
                np.maximum(box[:2] + end, 0).astype(int)
                for end in (np.floor(steps * place), np.ceil(steps * np.add(place, 1)))
            )
            if (part := x[images[k], :, low[0] : high[0], low[1] : high[1]]).size:
                y[k, :, *place] = pool(part, (1, 2))
    return y


def roi_align(is_max, x, rois, images, out, ratio=None):
    y = np.empty((len(rois), x.shape[1], *out))
    for k, box in enumerate(rois):
        steps = np.maximum(box[2:] - box[:2], 1) / out
        counts = np.ceil(steps).astype(int) if ratio is None else np.array([ratio] * 2)
        for place in np.ndindex(*out):
            at = box[:2] + steps * (place + (np.array(list(np.ndindex(*counts))) + 0.5) / counts)
            at = at[((at >= -1) & (at <= x.shape[2:])).all(1)]
            values = sampled(x[images[k], None], [at[:, 0]], [at[:, 1]], "nearest")[0]
            y[k, :, *place] = values.max(1, initial=-np.inf) if is_max else values.sum(1) / counts.prod()
    return y


def ctc(x, labels, steps, counts):
    """The sum over all paths, with blank 0."""
    logs, losses = log_softmax(x, 2), []
    for row, (time, count) in enumerate(zip(steps, counts)):
        paths = itertools.product(range(x.shape[2]), repeat=time)
        fitting = (p for p in paths if [s for s, _ in itertools.groupby(p) if s] == labels[row, :count].tolist())
        losses.append(-logsumexp([logs[range(time), row, p].sum() for p in fitting]))
    return np.array(losses)


def crf_paths(cost, x):
    """The score of each path through one row."""
    paths = itertools.product(range(len(cost)), repeat=len(x))
    return {p: x[range(len(x)), p].sum() + cost[p[:-1], p[1:]].sum() for p in paths}


def crf(cost, xs, ys, lengths):
    rows = [crf_paths(cost, xs[:n, row]) for row, n in enumerate(lengths)]
    return np.array([logsumexp([*s.values()]) - s[tuple(ys[:n, row])] for row, (s, n) in enumerate(zip(rows, lengths))])


def best_paths(cost, xs, lengths):
    best = [max(crf_paths(cost, xs[:n, row]).items(), key=lambda item: item[1]) for row, n in enumerate(lengths)]
    return np.array([score for _, score in best]), np.int32([p + (-1,) * (len(xs) - len(p)) for p, _ in best]).T


def lstm(c, new, inflow, forgets, output):
    c = (np.tanh(new) * expit(inflow)).sum(0) + (expit(forgets) * c).sum(0)
    return c, expit(output) * np.tanh(c)


def interleaved_lstm(cs, xs):
    new, inflow, forget, output = (np.array(xs)[..., gate::4] for gate in range(4))
    return lstm(np.array(cs), new, inflow, forget, output.sum(0))


def n_step(kind, directions, states, ws, bs, x, lengths):
    """One row and step at a time. Returns the last states, and the outputs of all steps' running rows."""
    states, gates = [state.copy() for state in states], ws.shape[1] // 2
    for layer in range(0, len(ws), directions):
        y = np.zeros((*x.shape[:2], directions, states[0].shape[2]))
        for side, (row, length) in itertools.product(range(directions), enumerate(lengths)):
            at, w, b = (layer + side, row), ws[layer + side], bs[layer + side]
            for t in range(length)[:: 1 - 2 * side]:
                inflow = x[t, row].reshape(-1, w.shape[2]).sum(0)
                u, v = w[:gates] @ inflow + b[:gates], w[gates:] @ states[0][at] + b[gates:]
                if kind == "lstm":
                    i, f, a, o = u + v
                    states[1][at], states[0][at] = lstm(states[1][at][None], a[None], i[None], f[None], o)
                elif kind == "gru":
                    reset, update = expit(u[:2] + v[:2])
                    states[0][at] = (1 - update) * np.tanh(u[2] + reset * v[2]) + update * states[0][at]
                else:
                    states[0][at] = np.tanh(u[0] + v[0])
                y[t, row, side] = states[0][at]
        x = y.reshape(*y.shape[:2], -1)
    return [*states, np.concatenate([step[np.array(lengths) > t] for t, step in enumerate(x)])]


def summary(y, t):
    hits, chosen, support = (
        np.bincount(x, minlength=y.shape[1]) for x in (t[y.argmax(1) == t], y.argmax(1)[t >= 0], t[t >= 0])
    )
    return [hits / chosen, hits / support, 2 * hits / (chosen + support), support]


def clustering(x, labels):
    count, masks = x.shape[1], [labels == k + 1 for k in range(x.shape[1])]
    centres = np.array([[image[:, m].sum(1) / max(m.sum(), 1) for image, m in zip(x, mask)] for mask in masks])
    strays = [
        np.maximum(np.linalg.norm(x - c[..., None, None], axis=1) - 0.5, 0)[m] ** 2 for c, m in zip(centres, masks)
    ]
    gaps = [np.maximum(3 - np.linalg.norm(a - b, axis=1), 0) ** 2 for a, b in itertools.combinations(centres, 2)]
    size = np.linalg.norm(centres, axis=(1, 2)).sum() / (count * len(x))
    return [np.mean([s.mean() for s in strays]), np.mean(gaps), 0.001 * size]


def black_out(x, t, W, samples):
    logs = log_softmax(np.einsum("nf,nsf->ns", x, W[np.c_[t, samples]]), 1)
    return np.mean(-logs[:, 0] - np.log1p(-np.exp(logs[:, 1:])).sum(1))


def scatter_add(a, b):
    y = a.copy()
    np.add.at(y, (slice(1, None), [0, 2, 0]), b)
    return y


def unpooled(x, ksize, stride, pad, size, offsets=None):
    y = np.zeros((*x.shape[:2], *(np.add(size, 2 * pad + stride))))
    for place, (tap, offset) in itertools.product(np.ndindex(x.shape[2:]), enumerate(np.ndindex((ksize,) * len(size)))):
        chosen = 1 if offsets is None else offsets[:, :, *place] == tap
        y[:, :, *(np.multiply(place, stride) + offset)] += x[:, :, *place] * chosen
    return y[:, :, *(slice(pad, pad + length) for length in size)]


def blocks(x, size):
    """Windows that tile the spatial axes, as a last axis."""
    windows = np.lib.stride_tricks.sliding_window_view(x, (size,) * (x.ndim - 2), range(2, x.ndim))
    windows = windows[:, :, *[slice(None, None, size)] * (x.ndim - 2)]
    return windows.reshape(*windows.shape[: x.ndim], -1)


def stft(x, window, hop):
    frames = np.lib.stride_tricks.sliding_window_view(x, len(window), -1)[..., ::hop, :]
    spectra = np.fft.rfft(frames * window).swapaxes(-1, -2)
    return [spectra.real, spectra.imag]
