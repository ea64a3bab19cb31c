"""What needs no GPU of `residue`: its tables, its memory, and that its kernels compile."""

import dataclasses
import itertools
import math
import random

import pytest
from support import dense_problem
from test_kernels_compile import compile_cleanly, scaled

from jax_gemm.families.residue import FAMILY, moduli
from jax_gemm.families.residue.panels import panels_of
from jax_gemm.model.device import TARGETS


def residue_of(number, modulus, weights):
    """As the cut finds it."""
    low, high, start = weights
    places = (low | high << 32).to_bytes(8, "little")
    return (start + sum(map(int.__mul__, places, (number + 2**56).to_bytes(8, "little")))) % modulus


def planes_of(parts, system):
    each = [
        [residue_of(part, *pair) for pair in zip(system.each, weights, strict=True)]
        for part, weights in zip(parts, system.byte_weights(), strict=True)
    ]
    if not system.roots:
        return each[0]
    return [re + sign * im for sign in (1, -1) for re, im in zip(*each, strict=True)]


@pytest.mark.parametrize("system", [moduli.REAL, moduli.COMPLEX], ids=["real", "complex"])
def test_the_tables_multiply_integers(system):
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(system.each, 2))
    assert max(system.each) <= 256 and 2**110 < system.product < 2**112
    parts, rng = 1 + bool(system.roots), random.Random(0)
    largest = math.isqrt(int(system.most_squares) // parts)
    for _ in range(200):
        a, b = ([rng.randint(-largest, largest) for _ in range(parts)] for _ in "ab")
        planes = zip(planes_of(a, system), planes_of(b, system), itertools.cycle(system.each))
        residues = [x * y % modulus for x, y, modulus in planes]
        rebuilt = [
            sum(
                (word >> 16 * half & 0xFFFF) * residues[2 * pair + half] << 16 * limb
                for pair, limbs in enumerate(weights)
                for limb, word in enumerate(limbs)
                for half in range(2)
            )
            for weights in system.limb_weights()
        ]
        (a_re, a_im), (b_re, b_im) = ([*x, 0][:2] for x in (a, b))
        expected = [a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re][:parts]
        half = system.product // 2
        assert [(x + half) % system.product - half for x in rebuilt] == expected


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int16", "int32", "int64"])
@pytest.mark.parametrize(
    "sizes",
    [
        (16384, 16384, 16384),
        (16384, 16384, 100),
        (512, 512, 2**20),
        (8192, 8192, 2**17 + 1),
        (2**22, 33, 33),
        (5, 2**23, 5),
        (33, 33, 33, 2**15),
    ],
    ids=str,
)
def test_it_keeps_the_memory_rule(dtype, sizes):
    problem = dense_problem(dtype, *sizes)
    call = FAMILY.best_plan(problem, TARGETS["sm_90"]).call
    assert sum(call.scratch_bytes) <= 2 * problem.bytes + 2**26
    assert len(call.launches) <= 64


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int16", "int64"])
def test_so_does_a_gram_product(dtype):
    problem = dataclasses.replace(dense_problem(dtype, 8192, 8192, 500, 1, "b"), gram=True)
    call = FAMILY.best_plan(problem, TARGETS["sm_90"]).call
    assert sum(call.scratch_bytes) <= 2 * problem.bytes + 2**26


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("transposed", ["", "a", "b"])
@pytest.mark.parametrize("side", [20, 256, 384])
def test_a_small_result_reads_its_operands_once_where_memory_is_slow(dtype, transposed, side):
    problem = dense_problem(dtype, side, side, 2**19 + 2, 1, transposed)
    panels = panels_of(problem, TARGETS["sm_89"])
    assert all(x.reads_once for x in panels)
    read = sum(x.problem.whole_k * (x.a.lines + x.b.lines) for x in panels)
    assert read == 2 * side * problem.k_size


def large(dtype, **changes):
    return dataclasses.replace(dense_problem(dtype, 2048, 2048, 2048), **changes)


KINDS = {
    "real": large("float64"),
    "complex": scaled(large("complex128")),
    "real by complex": scaled(large("complex128", a=large("float64").a)),
    "gram": large("complex128", gram=True),
    "shared sums": dense_problem("float64", 99, 77, 99_999, 3, "ab"),
    "int16": scaled(large("int16")),
    "uint64": large("uint64", gram=True),
}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("kind", KINDS)
def test_its_kernels_compile(kind, target):
    compile_cleanly(FAMILY.best_plan(KINDS[kind], TARGETS[target]), TARGETS[target])
