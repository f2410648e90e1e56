"""Operators as plain loops over their definitions, in float64. They share no code with the product."""

import math

import numpy as np


def positions(size, kernel, stride, pad, dilate, cover_all=False):
    rounded = math.ceil if cover_all else math.floor
    each = zip(size, kernel, stride, pad, dilate)
    return tuple(rounded((d + 2 * p - r * (k - 1) - 1) / s) + 1 for d, k, s, p, r in each)


def reads(size, kernel, stride, pad, dilate, out):
    """Each kernel offset, position and index that is not padding, with offsets in row-major order."""
    for j in np.ndindex(*kernel):
        for o in np.ndindex(*out):
            index = tuple(a * s - p + b * r for a, b, s, p, r in zip(o, j, stride, pad, dilate))
            if all(0 <= i < d for i, d in zip(index, size)):
                yield (..., *j), (..., *o), (..., *index)


def biased(y, b):
    return y if b is None else y + b.reshape(b.shape + (1,) * (y.ndim - 1 - b.ndim))


def blocks(count, groups):
    return [slice(g * count // groups, (g + 1) * count // groups) for g in range(groups)]


def convolution(x, w, b=None, *, stride, pad, dilate, groups, cover_all):
    out = positions(x.shape[2:], w.shape[2:], stride, pad, dilate, cover_all)
    y = np.zeros((len(x), len(w), *out))
    for j, o, index in reads(x.shape[2:], w.shape[2:], stride, pad, dilate, out):
        for u, v in zip(blocks(len(w), groups), blocks(x.shape[1], groups)):
            y[o][:, u] += x[index][:, v] @ w[j][u].T
    return biased(y, b)


def deconvolution(x, w, b=None, *, stride, pad, dilate, groups, outsize):
    if outsize is None:
        each = zip(x.shape[2:], w.shape[2:], stride, pad, dilate)
        outsize = [s * (d - 1) + r * (k - 1) + 1 - 2 * p for d, k, s, p, r in each]
    y = np.zeros((len(x), w.shape[1] * groups, *outsize))
    for j, o, index in reads(outsize, w.shape[2:], stride, pad, dilate, x.shape[2:]):
        for u, v in zip(blocks(y.shape[1], groups), blocks(len(w), groups)):
            y[index][:, u] += x[o][:, v] @ w[j][v]
    return biased(y, b)


def local_convolution(x, w, b=None, *, stride):
    y = np.zeros((len(x), *w.shape[:3]))
    for j, o, index in reads(x.shape[2:], w.shape[4:], stride, (0, 0), (1, 1), w.shape[1:3]):
        y[o] += x[index] @ w[j][:, o[1], o[2]].T
    return biased(y, b)


def im2col(x, *, ksize, stride, pad, dilate=None, cover_all=False, pval=0):
    dilate = dilate or (1,) * len(ksize)
    out = positions(x.shape[2:], ksize, stride, pad, dilate, cover_all)
    col = np.full((*x.shape[:2], *ksize, *out), pval, x.dtype)
    for j, o, index in reads(x.shape[2:], ksize, stride, pad, dilate, out):
        col[j + o[1:]] = x[index]
    return col


def col2im(col, *, stride, pad, dims, dilate):
    kernel, out = col.shape[2 : 2 + len(dims)], col.shape[2 + len(dims) :]
    x = np.zeros((*col.shape[:2], *dims), col.dtype)
    for j, o, index in reads(dims, kernel, stride, pad, dilate, out):
        x[index] += col[j + o[1:]]
    return x


def max_pooling(x, **window):
    return im2col(x, pval=-np.inf, **window).max(tuple(range(2, x.ndim)))


def average_pooling(x, pad_value=0, **window):
    taps = tuple(range(2, x.ndim))
    counted = im2col(np.ones_like(x), pval=pad_value is not None, **window)
    return im2col(x, **window).sum(taps) / counted.sum(taps)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def erf(x):
    return np.vectorize(math.erf, otypes=[float])(x)


def sru(x, w, b, c0=None, *, use_tanh=True, mask_x=None):
    (wz, wf, wr), (bf, br) = np.split(w, 3), np.split(b, 2)
    h, c = np.zeros_like(x), np.zeros_like(x)
    cell = 0 if c0 is None else c0
    for t in range(x.shape[2]):
        v = x[:, :, t] * (1 if mask_x is None else mask_x)
        f, r = sigmoid(v @ wf.T + bf), sigmoid(v @ wr.T + br)
        c[:, :, t] = cell = f * cell + (1 - f) * (v @ wz.T)
        h[:, :, t] = r * (np.tanh(cell) if use_tanh else cell) + (1 - r) * v
    return h, c, cell


def logsumexp(x, axis, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def reduced(losses, counted, normalize, reduce):
    return losses if reduce == "no" else losses.sum() / max(counted.sum() if normalize else len(losses), 1)


def softmax_cross_entropy(x, t, *, class_weight, ignore_label, normalize, reduce):
    losses = np.zeros(t.shape)
    for index in np.ndindex(*t.shape):
        if t[index] != ignore_label:
            scores = x[(index[0], slice(None), *index[1:])]
            weight = 1 if class_weight is None else class_weight[t[index]]
            losses[index] = (logsumexp(scores, 0) - scores[t[index]]) * weight
    return reduced(losses, t != ignore_label, normalize, reduce)


def sigmoid_cross_entropy(x, t, *, normalize, reduce):
    return reduced((np.log1p(np.exp(x)) - t * x) * (t != -1), t != -1, normalize, reduce)


def normalization(x, gamma, beta, mean=None, var=None, *, eps, axis):
    if mean is None:
        mean, var = x.mean(axis), x.var(axis)
    gamma, beta, mean, var = (np.expand_dims(value, axis) for value in (gamma, beta, mean, var))
    return gamma * (x - mean) / np.sqrt(var + eps) + beta


def cells(shape, strides, offset):
    """The cell of each element of a strided view."""
    found = [offset + sum(i * s for i, s in zip(index, strides)) for index in np.ndindex(*shape)]
    return np.array(found, int).reshape(shape)


def rotary_embedding(x, positions=None, base=10000, interleaved=False):
    """Each pair is a complex number."""
    half, y = x.shape[-1] // 2, np.empty_like(x)
    real, imaginary = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    places = np.arange(x.shape[-2]) if positions is None else np.asarray(positions)
    turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * places[..., None] / base ** (np.arange(half) / half))
    y[real], y[imaginary] = turned.real, turned.imag
    return y
