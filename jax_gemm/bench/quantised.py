"""Products of quantised operands, which plain JAX widens before it multiplies them.

Each function takes the left operand, the right one, and the group sizes if it is ragged. A
quantised operand is a tuple that starts with its codes. `wide` is the type to multiply in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.bench import decoding, torch_rivals
from jax_gemm.bench.programs import Program, Random, Rival, group_sizes
from jax_gemm.bench.quantised_operands import (
    BLOCK,
    POOL,
    activations,
    codes,
    in_blocks,
    in_groups,
    widened_blocks,
    widened_groups,
)


def _by_groups(x: jax.Array, weights: Any, wide: str = "bfloat16") -> jax.Array:
    return x.astype(wide) @ widened_groups(weights, wide)


def _group_operands(dtype: Any, group: int, random: Random, m: int, n: int, k: int) -> Any:
    return activations(random, m, k), in_groups(random, dtype, group, k, n)


_int4_operands = functools.partial(_group_operands, jnp.int4, 128)
_fp4_operands = functools.partial(_group_operands, jnp.float4_e2m1fn, 32)


def _zero_point_operands(random: Random, m: int, n: int, k: int) -> Any:
    x, (w, scales) = _group_operands(jnp.uint4, 128, random, m, n, k)
    return x, (w, scales, codes(random, jnp.uint4, *scales.shape))


def _by_transposed_groups(x: jax.Array, weights: Any, wide: str = "bfloat16") -> jax.Array:
    w, scales = (each.astype(wide) for each in weights)
    return x.astype(wide) @ (w.reshape(*scales.shape, -1) * scales[..., None]).reshape(w.shape).T


def _transposed_operands(random: Random, m: int, n: int, k: int) -> Any:
    x, (_, scales) = _int4_operands(random, m, n, k)
    return x, (codes(random, jnp.int4, n, k), scales.T)


def _by_columns(x: jax.Array, weights: Any, wide: str = "bfloat16") -> jax.Array:
    w, scales = (each.astype(wide) for each in weights)
    return (x.astype(wide) @ w) * scales


def _column_operands(random: Random, m: int, n: int, k: int) -> Any:
    x, (w, scales) = _group_operands(jnp.int8, k, random, m, n, k)
    return x, (w, scales[0])


def _by_blocks(a: Any, b: Any, wide: str = "bfloat16") -> jax.Array:
    return widened_blocks(a, wide) @ widened_blocks(b, wide).T


def _block_operands(random: Random, m: int, n: int, k: int) -> Any:
    return in_blocks(random, 1, m, k), in_blocks(random, BLOCK, n, k)


def _experts(x: jax.Array, weights: Any, sizes: jax.Array, wide: str = "bfloat16") -> jax.Array:
    return lax.ragged_dot(x.astype(wide), widened_groups(weights, wide), sizes)


def _expert_operands(random: Random, m: int, n: int, k: int, experts: int) -> Any:
    weights = in_groups(random, jnp.int4, 128, experts, k, n)
    return activations(random, m, k), weights, group_sizes(experts, m)


def _ragged_blocks(a: Any, b: Any, sizes: jax.Array, wide: str = "bfloat16") -> jax.Array:
    return lax.ragged_dot(widened_blocks(a, wide), widened_blocks(b, wide).mT, sizes)


def _ragged_block_operands(random: Random, m: int, n: int, k: int, groups: int) -> Any:
    a, b = in_blocks(random, 1, m, k), in_blocks(random, BLOCK, groups, n, k)
    return a, b, group_sizes(groups, m)


def _exact_rows(
    function: Callable[..., jax.Array],
    rows: np.ndarray,
    lhs: Any,
    rhs: Any,
    sizes: jax.Array | None = None,
) -> jax.Array:
    lhs = jax.tree.map(lambda x: x[rows], lhs)
    if sizes is None:
        return function(lhs, rhs, wide="float64")
    ends = (rows < sizes.cumsum()[:, None]).sum(1)
    return function(lhs, rhs, jnp.diff(ends, prepend=0).astype(sizes.dtype), wide="float64")


def _operations(m: int, n: int, k: int, *_: int) -> int:
    return 2 * m * n * k


def _product(
    kind: str,
    function: Callable[..., jax.Array],
    operands: Callable[..., Any],
    sizes: tuple[int, ...],  # M, N, K, and the groups of a ragged product
    *rivals: Rival,
) -> Program:
    m, n, k, *groups = sizes
    return Program(
        f"{kind}, {m}x{n}x{k}" + "".join(f" in {count} groups" for count in groups),
        POOL,
        function,
        operands,
        sizes,
        small_sizes=(min(m, 8), 3 * BLOCK, 2 * BLOCK, *(3 for _ in groups)),
        tolerance=0.01,
        exact_rows=functools.partial(_exact_rows, function),
        operations=_operations,
        rivals=rivals,
    )


_WEIGHTS = 28672, 8192

QUANTISED = [
    *(
        _product("int4 by 128", _by_groups, _int4_operands, (m, *_WEIGHTS), torch_rivals.INT4)
        for m in (1, 16, 64, 256)
    ),
    # PyTorch's int4 kernel reads the weights again for every 16 rows, so it is no rival here.
    _product("int4 by 128", _by_groups, _int4_operands, (4096, *_WEIGHTS)),
    _product(
        "int4 by 128 stored NxK",
        _by_transposed_groups,
        _transposed_operands,
        (16, *_WEIGHTS),
        torch_rivals.TRANSPOSED_INT4,
    ),
    _product(
        "uint4 by 128 with zero points",
        _by_groups,
        _zero_point_operands,
        (16, *_WEIGHTS),
        torch_rivals.INT4,
    ),
    _product("fp4 by 32", _by_groups, _fp4_operands, (16, *_WEIGHTS)),
    _product("int8 by column", _by_columns, _column_operands, (16, *_WEIGHTS)),
    *(
        _product("fp8 blocks", _by_blocks, _block_operands, sizes, torch_rivals.FP8_BLOCKS)
        for sizes in ((8192, 8192, 8192), (4096, 7168, 2048), (64, *_WEIGHTS))
    ),
    _product("int4 by 128 experts", _experts, _expert_operands, (512, 1536, 2048, 128)),
    # XLA multiplies every row by every group, which with only 8 groups is still affordable.
    _product("ragged fp8 blocks", _ragged_blocks, _ragged_block_operands, (32768, 7168, 2048, 8)),
    *decoding.DECODING,
]
