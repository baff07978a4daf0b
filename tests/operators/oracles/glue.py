"""The oracles of the glue operators, which are NumPy's own functions."""

import builtins

import numpy as np

from tests.operators.oracles.rules import approximate_sum


def gather(a, indices):
    zero_row = np.zeros((1, *a.shape[1:]), a.dtype)
    return {"out": np.asarray(np.concatenate([a, zero_row])[indices])}


def concat(*, axis=0, **parts):
    return {"out": np.concatenate(list(parts.values()), axis)}


def slice(a, *, start=None, stop=None, step=1, axis=0):
    return {"out": a.take(np.arange(a.shape[axis])[builtins.slice(start, stop, step)], axis)}


def reshape(a, *, shape):
    return {"out": a.reshape(shape)}


def cast(a, *, dtype):
    return {"out": a.astype(dtype)}


def add(x1, x2):
    return {"out": x1 + x2}


def subtract(x1, x2):
    return {"out": x1 - x2}


def multiply(x1, x2):
    return {"out": x1 * x2}


def divide(x1, x2):
    return {"out": x1 / x2}


def relu(x):
    return {"out": np.maximum(x, 0)}


def linear(x, weight, bias=None):
    def compute_expected(x, weight, bias):
        return np.einsum("...i,io->...o", x, weight) + (0 if bias is None else bias)

    return {"out": approximate_sum(compute_expected, x, weight, bias)}


def reduce(a, *, op="max", axis, keepdims=False):
    if op == "max":
        return {"out": np.asarray(a.max(axis, keepdims=keepdims))}
    if op == "sum" and a.dtype.kind != "f":
        return {"out": np.asarray(a.astype(object).sum(axis, keepdims=keepdims), np.int64)}
    divisor = np.float64(a.shape[axis] if op == "mean" else 1)
    return {
        "out": approximate_sum(lambda a: np.asarray(a.sum(axis, keepdims=keepdims) / divisor), a)
    }
