"""Turns Gaussian operands into those on which scaled and rounded lines would lose accuracy."""

import numpy as np


def powers(least, most, count, seed=None):
    exponents = np.linspace(least, most, count)
    if seed is not None:
        np.random.default_rng(seed).shuffle(exponents)
    return np.exp2(exponents)


def thinned(array, share, seed):
    return array * (np.random.default_rng(seed).random(array.shape) < share)


def with_outlier(array, value):
    array = array.copy()
    array[5, 7] = value
    return array


def only_small_entries_meet(a, b):
    a, b = a.copy(), b.copy()
    a[:, 0], b[0] = 2.0**35, 0
    return a, b


def graded(a, b, least, most, seed=None):
    scales = powers(least, most, len(b), seed)
    return a * scales, b / scales[:, None]


AWKWARD = {
    "graded over 2^80": lambda a, b: graded(a, b, -40, 40),
    "graded upwards": lambda a, b: graded(a, b, 0, 80, seed=0),
    "graded over 2^30": lambda a, b: graded(a, b, -15, 15),
    "graded over 2^20": lambda a, b: graded(a, b, -10, 10),
    "graded over 2^200": lambda a, b: graded(a, b, -100, 100),
    "graded into the subnormals": lambda a, b: graded(a * 2.0**-100, b * 2.0**40, -45, 5),
    "graded alike": lambda a, b: (
        a * powers(-40, 40, len(b)),
        b * powers(-20, 20, len(b))[:, None],
    ),
    "rows of any size": lambda a, b: (
        a * powers(-80, 50, len(a), 0)[:, None],
        b * powers(-40, 50, b.shape[1]),
    ),
    "subnormal by large": lambda a, b: (a * 2.0**-135, b * 2.0**80),
    "results that underflow": lambda a, b: (a * 2.0**-70, b * 2.0**-70),
    "one outlier": lambda a, b: (with_outlier(a, 1e30), b),
    "an outlier in each": lambda a, b: (with_outlier(a, 1e12), with_outlier(b, -1e14)),
    "an outlier that meets zeros": only_small_entries_meet,
    "sparse": lambda a, b: (thinned(a**5, 0.01, 0), thinned(b**5, 0.01, 1)),
    "triangular": lambda a, b: (np.tril(a), np.tril(b)),
    "log-normal": lambda a, b: (a * np.exp(6 * a.real), b * np.exp(6 * b.real)),
    "softmax": lambda a, b: (np.exp(20 * (a - a.real.max(1, keepdims=True))), b),
}
