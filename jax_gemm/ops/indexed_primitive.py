"""gather_matmul's primitive: `c[k[i]] += a[i_a[i]] @ b[i_b[i]]` for each pair i, from c = 0.

The three arrays are stacks of matrices, and any of them may go without indices, which then count
up. Exchanging c with a or b gives the transposes. An index out of range is held as the complement
of the nearest one in range: as in JAX, reading clamps it and writing drops it.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import convert, sum_type
from jax_gemm.lowering.indexed import decide_indexed, position_read
from jax_gemm.lowering.mesh.route import can_shard, on_shards_or_else
from jax_gemm.lowering.mesh.shardwise import Shard, Shardwise
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.ops.bilinear import ProductOptions, define_jvp, require_xla
from jax_gemm.ops.product_primitive import reroute
from jax_gemm.ops.rules import define_rules, product_checks
from jax_gemm.routing.request import RefusalError

indexed_p = core.Primitive("jax_gemm_gather_matmul")

_MAX_MATRICES = 2**31 - 2  # indices are int32


def indexed_product(
    product: ProductOptions, a: Any, b: Any, indices: Mapping[str, jax.Array], count: int
) -> jax.Array:
    """`indices` has int32 vectors for some of "a", "b" and "c". The result has `count` matrices."""
    indexed = "".join(sorted(indices))
    sizes = (a.shape[0], b.shape[0], count, indices[indexed[0]].shape[0])
    for name, size in zip(("a", "b", "the result", "the batch"), sizes, strict=True):
        if isinstance(size, int) and size > _MAX_MATRICES:
            raise ValueError(
                f"gather_matmul: {name} has more than {_MAX_MATRICES} matrices. Split it up."
            )
    operands = _compat.vary_together(a, b, *(indices[name] for name in indexed))
    return indexed_p.bind(*operands, product=product, indexed=indexed, count=count)


def shifted(index: jax.Array, offset: Any, scale: int = 1) -> jax.Array:
    """`index * scale + offset`, still marked if it was out of range."""
    index, offset = jnp.broadcast_arrays(index, offset)
    moved = position_read(index) * scale + offset
    return jnp.where(index < 0, ~moved, moved)


def _meaning(
    a: Any, b: Any, *indices: Any, product: ProductOptions, indexed: str, count: int
) -> jax.Array:
    given = dict(zip(indexed, indices, strict=True))
    options = product.options
    pairs, rows, columns = indices[0].shape[0], a.shape[1], b.shape[2]
    if pairs == 0:
        return jnp.zeros((count, rows, columns), product.dtype)

    def gathered(name: str, stack: jax.Array) -> jax.Array:
        if name not in given or stack.shape[0] == 1:
            return stack
        return stack.at[position_read(given[name])].get(mode="promise_in_bounds")

    a, b = gathered("a", a), gathered("b", b)
    if "c" in given and count == 1:  # one long sum, which needs no product for each pair
        a, b = (jnp.where(given["c"][:, None, None] < 0, jnp.zeros((), x.dtype), x) for x in (a, b))
        return lax.dot_general(a, b, (((0, 2), (0, 1)), ((), ())), **options)[None]
    products = jnp.broadcast_to(jnp.matmul(a, b, **options), (pairs, rows, columns))
    if "c" not in given:
        return products
    targets = jnp.where(given["c"] < 0, count, given["c"])
    wide = sum_type(product.dtype)  # in bfloat16, a thousand ones would add up to 256
    sums = (
        jnp.zeros((count, rows, columns), wide)
        .at[targets]
        .add(convert(products, wide), mode="drop")
    )
    return convert(sums, product.dtype)


def _abstract_eval(
    a: Any, b: Any, *_: Any, product: ProductOptions, indexed: str, count: int
) -> Any:
    return _compat.unsplit_like(a, (count, a.shape[1], b.shape[2]), product.dtype)


def _as_plain_product(*operands: Any, product: ProductOptions, **params: Any) -> jax.Array:
    meaning = functools.partial(_meaning, product=product, **params)
    return reroute(meaning, *operands, request=product.request)


def _of_shard(
    product: ProductOptions, indexed: str, shard: Shard, a: Any, b: Any, *indices: Any
) -> list[jax.Array]:
    """Where a stack is split, each pair counts only on the devices that hold its matrix."""
    given, lengths = dict(zip(indexed, indices, strict=True)), (len(a), len(b), shard.shape[0])
    held = []
    for name, length in zip("abc", lengths, strict=True):
        if name in shard.parts:
            place = (given[name] if name == "c" else position_read(given[name])) - shard.firsts[
                name
            ]
            held.append((place >= 0) & (place < length))
            given[name] = jnp.clip(place, 0, length - 1)
    is_held = functools.reduce(operator.and_, held) if held else None
    if is_held is not None and "c" in given:
        given["c"] = jnp.where(is_held, given["c"], -1)
    result = indexed_product(product, a, b, given, shard.shape[0])
    if is_held is not None and "c" not in given:
        result = jnp.where(is_held[:, None, None], result, jnp.zeros((), result.dtype))
    return [shard.total(result)]


def _shardwise(product: ProductOptions, indexed: str) -> Shardwise:
    a, b, c = (name if name in indexed else "pairs" for name in "abc")
    operands = ((a, "m", "k"), (b, "k", "n"), *[("pairs",)] * len(indexed))
    ways, params = (functools.partial(_of_shard, product, indexed),), (product, indexed)
    return Shardwise(
        operands, (c, "m", "n"), ways, product.request, params, False, tuple(indexed), ("pairs",)
    )


def _decide(site: Site, *operands: Any, product: ProductOptions, indexed: str, count: int) -> Route:
    params: Any = {"product": product, "indexed": indexed, "count": count}
    request, meaning = product.request, functools.partial(_meaning, **params)

    plainly = Route.of(functools.partial(_as_plain_product, **params), site, operands)
    # Batch invariance comes from `accelerate` or `enable`, and applies to the product as written.
    if request.batch_invariant:
        return plainly
    try:
        if can_shard(site, request) and not product.indexes_a_batch:
            return on_shards_or_else(site, operands, _shardwise(product, indexed), meaning)
        return decide_indexed(site, operands, request, meaning, indexed, product.precision)
    except RefusalError:
        if not request.recognised or request.name == "native":
            raise
        return plainly


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    """Lays the mapped stacks end to end, and moves each one's indices to where it now starts."""
    product, indexed, count = params["product"], params["indexed"], params["count"]
    if _compat.any_split(operands):
        require_xla("gather_matmul", product.request)
        return jax.vmap(functools.partial(_meaning, **params), tuple(axes))(*operands), 0

    size = axis_data.size
    a, b, *indices = (
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    )
    given = dict(zip(indexed, indices, strict=True))
    pairs = indices[0].shape[-1]
    lengths = {"a": a.shape[-3], "b": b.shape[-3], "c": count}
    joined = {}
    for name, mapped in zip("abc", (a.ndim == 4, b.ndim == 4, True), strict=True):
        if name in given or not mapped:
            index = given[name] if name in given else lax.iota("int32", pairs)
            if mapped:
                index = shifted(index, lax.broadcasted_iota("int32", (size, 1), 0) * lengths[name])
            joined[name] = jnp.broadcast_to(index, (size, pairs)).ravel()
    a, b = (lax.collapse(x, 0, x.ndim - 2) for x in (a, b))
    result = indexed_product(product._replace(indexes_a_batch=True), a, b, joined, size * count)
    return result.reshape(size, count, *result.shape[1:]), 0


def _transpose(
    cotangent: Any, a: Any, b: Any, *indices: Any, product: ProductOptions, indexed: str, count: int
) -> list[Any]:
    results: list[Any] = [None] * (2 + len(indices))
    if isinstance(cotangent, ad.Zero):
        return results
    position = 0 if ad.is_undefined_primal(a) else 1
    aval = (a, b)[position].aval
    exchange = str.maketrans(("ac", "bc")[position], ("ca", "cb")[position])
    given = dict(zip(indexed.translate(exchange), indices, strict=True))
    factors = (a.mT, cotangent) if position else (cotangent, b.mT)
    pulled_back = indexed_product(product.derived(), *factors, given, aval.shape[0])
    results[position] = convert(pulled_back, aval.dtype)
    return results


define_rules(
    indexed_p,
    abstract_eval=_abstract_eval,
    batch=_batch,
    transpose=_transpose,
    decide=_decide,
    on_xla=_as_plain_product,
    checks=product_checks(indexed_p),
)
define_jvp(indexed_p)
