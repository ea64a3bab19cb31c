"""Random programs under random transformations, on every implementation, against plain JAX.

`--seeds N` sets how many there are for each implementation.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_programs import Dice, largest_array, random_program
from support import (
    FLOATS,
    KERNELS,
    MARKS,
    assert_same,
    dtypes_of,
    integers,
    on_cpu,
    run_poisoned,
    spec,
    widened,
)

from jax_gemm.lowering.decisions import dry_run
from jax_gemm.planner import RefusalError

LONGEST_SIDES = {"host": 24, "tiny": 64, "naive": 64}


def accepted_program(implementation, seed):
    """The first of this seed's programs that the implementation takes, and its type."""
    dtypes = dtypes_of(implementation)
    dtypes = [*dtypes, *3 * [x for x in dtypes if x in FLOATS]]
    for attempt in range(50):
        dtype = dtypes[np.random.default_rng([seed, attempt]).integers(len(dtypes))]
        dice = Dice([attempt, seed, 1], dtype, LONGEST_SIDES.get(implementation, 300))
        program = random_program(dice, implementation)
        try:
            with dry_run() as decisions:  # which, unlike explain, sees products that go unused
                operands = (spec(dtype, *shape) for shape in program.shapes)
                traced = jax.jit(program.ours, keep_unused=True).trace(*operands)
                traced.lower(lowering_platforms=("cpu" if implementation == "host" else "cuda",))
        except RefusalError:
            continue
        if decisions and largest_array(program) <= 2**21:
            assert all(each.choice.plan for each in decisions), program.text
            return program, dtype
    pytest.fail(f"{implementation} takes none of these programs")


def overflows(program, operands):
    """A small result can hide a value on the way that float16 cannot hold."""
    is_float16 = operands[0].dtype == np.float16
    return is_float16 and not np.isfinite(on_cpu(program.plain, *operands)).all()


def exact_case(program, dtype, seed):
    """Operands so sparse that no value on the way needs rounding, and the result for them."""
    operands = [integers(shape, dtype, seed + at) for at, shape in enumerate(program.shapes)]
    if not jnp.issubdtype(dtype, jnp.inexact):
        return operands, on_cpu(program.plain, *operands)
    digits = 8 if dtype == "bfloat16" else 40 if jnp.finfo(dtype).bits == 64 else 11  # TF32's
    rng = np.random.default_rng(seed)
    while True:
        expected = on_cpu(program.plain, *map(widened, operands))
        is_small = abs(expected).max() <= 2**digits / 8
        if (is_small and not overflows(program, operands)) or not any(x.any() for x in operands):
            return operands, expected.astype(dtype)
        operands = [x * (rng.random(x.shape) < 0.7) for x in operands]


@pytest.mark.parametrize(
    "implementation",
    [
        *(pytest.param(name, marks=marks) for name, marks in MARKS.items()),
        pytest.param("native", marks=pytest.mark.gpu),
    ],
)
def test_a_random_program(implementation, seed):
    program, dtype = accepted_program(implementation, seed)
    print(dtype, program.shapes, program.text)
    operands, expected = exact_case(program, dtype, seed)
    assert_same(run_poisoned(program.ours, *operands), expected)


@pytest.mark.parametrize("implementation", KERNELS)
def test_each_kernel_plans_random_programs(target, implementation):
    for seed in range(3):
        program, dtype = accepted_program(implementation, seed)
        operands = [spec(dtype, *shape) for shape in program.shapes]
        assert jax.eval_shape(program.ours, *operands) == jax.eval_shape(program.plain, *operands)
