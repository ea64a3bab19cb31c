"""`accelerate` and `enable` find quantised operands in plain code, and mark nothing else."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, details, native
from jax import P, lax
from jax.extend import core
from meshes import each_kind, make_mesh, placed
from support import gaussian, lowered_text, widened

import jax_gemm
from jax_gemm.lowering.widened import widened_p
from jax_gemm.ops.product_primitive import product_p
from jax_gemm.ops.shortcut import shortcut_p
from jax_gemm.rewriting import block_scaled, enabling

K, N, GROUP = 64, 16, 16
G = K // GROUP
X = gaussian((3, K), "float32") / 64
on_host = functools.partial(native, implementation="host")


def codes(dtype, *shape, seed=0):
    random, shape = np.random.default_rng(seed), shape or (K, N)
    if not jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(random.normal(size=shape).astype(jnp.dtype(dtype)))
    least, most = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return jnp.asarray(random.integers(least, most + 1, shape).astype(jnp.dtype(dtype)))


def scales(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(1).uniform(0.01, 0.03, shape), dtype)


def f32(x):
    return x.astype("float32")


def by_group(x):
    return jnp.repeat(x, GROUP, 0)


def grouped(q, s):
    return (f32(q).reshape(G, GROUP, -1) * s[:, None]).reshape(K, -1)


def equations(jaxpr):
    """Those that run if every shortcut is taken."""
    for eqn in jaxpr.eqns:
        yield eqn
        inner = core.jaxprs_in_params(eqn.params)
        if eqn.primitive is shortcut_p:
            inner = [
                jax.make_jaxpr(eqn.params["fast"].__call__)(*(x.aval for x in eqn.invars)).jaxpr
            ]
        for each in inner:
            yield from equations(each)


def described(eqn):
    values, *others = (x.aval for x in eqn.invars[1:])
    return values.dtype.name, *(x.shape for x in others)


def found(function, *operands):
    """For each marker, the type of the values and the shapes of the other parts."""
    each = equations(jax.make_jaxpr(function)(*operands).jaxpr)
    return [described(x) for x in each if x.primitive is widened_p]


@pytest.fixture(autouse=True)
def vouched(monkeypatch):
    """Holds each marker that runs eagerly to its promise, and lists them."""
    seen = []

    def checked(wide, *parts):
        def whole(x):
            return np.kron(widened(x), np.ones(np.floor_divide(wide.shape, x.shape)))

        assert parts[0].shape == wide.shape and all(x.ndim == wide.ndim for x in parts)
        values, factors, zero_points = (*map(whole, parts), *(1, 0)[len(parts) - 1 :])
        rounding = 4 * float(jnp.finfo(wide.dtype).eps)
        np.testing.assert_allclose(widened(wide), (values - zero_points) * factors, rtol=rounding)
        seen.append(wide)
        return wide

    def run_shortcut(*arrays, plain, fast):
        is_runnable = isinstance(fast, block_scaled._BlockScaled)
        return fast(*arrays) if is_runnable else jax.core.eval_jaxpr(plain, (), *arrays)

    monkeypatch.setattr(widened_p, "impl", checked)
    monkeypatch.setattr(shortcut_p, "impl", run_shortcut)
    return seen


@pytest.fixture
def check(vouched):
    def check(function, operands, *expected, tolerance=1e-4):
        ours, plain = on_host(function), jax.jit(function)(*operands)
        assert found(ours, *operands) == list(expected)
        assert_close_trees(jax.jit(ours)(*operands), plain, tolerance)
        with jax.disable_jit():  # so that each marker is checked
            assert_close_trees(ours(*operands), plain, tolerance)
        assert len(vouched) >= len(expected)

    return check


def nibbles(words, shifts, axis):
    """Unpacks as GPTQ does along axis 0, and AWQ along axis 1."""
    shifts = jnp.expand_dims(shifts, [x for x in range(3) if x != axis + 1])
    fields = (jnp.expand_dims(words, axis + 1) >> shifts) & 15
    return lax.collapse(fields, axis, axis + 2)


def gptq(words, zeros, s):
    shifts = jnp.arange(0, 32, 4, dtype="int32")
    return f32(nibbles(words, shifts, 0) - by_group(nibbles(zeros, shifts, 1) + 1)) * by_group(s)


def mxfp4(packed, exponents):
    values = lax.bitcast_convert_type(packed, jnp.float4_e2m1fn).reshape(N, G, GROUP)
    return (f32(values) * f32(exponents)[..., None]).reshape(N, K).T


def paired(*halves):
    return jnp.stack(halves, -1).reshape(K, N)


I4, I8, U4, U8 = map(codes, ("int4", "int8", "uint4", "uint8"))
F8, BYTES = codes("float8_e4m3fn"), codes("uint8", K, N // 2)
S, Z = scales(G, N), codes("uint4", G, N, seed=2)
WORDS = codes("int32", K // 8, N)
AWQ_SHIFTS = 4 * np.int32([0, 4, 1, 5, 2, 6, 3, 7])
IN_GROUPS = ("int4", (G, N))

# For each, how the weights are made, from what, and the marker that they get.
SPELLINGS = {
    "bare": (f32, [I8], ("int8",)),
    "by tensor": (lambda q, s: f32(q) * s, [F8, scales()], ("float8_e4m3fn", (1, 1))),
    "by a number": (lambda q: 0.25 * f32(q), [I8], ("int8", (1, 1))),
    "by column": (lambda q, s: q * s, [I8, scales(N)], ("int8", (1, N))),
    "by row": (lambda q, s: s[:, None] * f32(q), [U8, scales(K)], ("uint8", (K, 1))),
    "divided": (lambda q, s: f32(q) / s, [I4, 1 / scales(N)], ("int4", (1, N))),
    "reshaped": (grouped, [I4, S], IN_GROUPS),
    "repeated": (lambda q, s: f32(q) * by_group(s), [I4, S], IN_GROUPS),
    "tiled": (
        lambda q, s: f32(q) * jnp.broadcast_to(s, (GROUP, G, 1)).reshape(K, 1),
        [I4, scales(G, 1)],
        ("int4", (K, 1)),
    ),
    "flattened": (
        lambda q, s: (f32(q).reshape(-1, 8) * s[:, None]).reshape(K, N),
        [I4, scales(K * N // 8)],
        ("int4", (K, 2)),
    ),
    "square blocks": (
        lambda q, s: f32(q) * jnp.kron(s, jnp.ones((8, 8), s.dtype)),
        [F8, scales(8, 2)],
        ("float8_e4m3fn", (8, 2)),
    ),
    "transposed after": (
        lambda q, s: (f32(q) * jnp.repeat(s, GROUP, 1)).T,
        [I4.T, S.T],
        ("int4", (N, G)),
    ),
    "transposed between": (lambda q, s: f32(q).T * by_group(s), [I4.T, S], IN_GROUPS),
    "sliced": (lambda q, s: grouped(q, s)[:, 4:], [I4, S], ("int4", (G, N - 4))),
    "split": (lambda q, s: jnp.split(grouped(q, s), 2, 1)[1], [I4, S], ("int4", (G, N // 2))),
    "two levels": (
        lambda q, s, t: f32(q) * f32(by_group(s)) * t,
        [codes("float4_e2m1fn"), codes("float8_e4m3fn", G, N), scales()],
        ("float4_e2m1fn", (G, N)),
    ),
    "casts between": (
        lambda q, s: f32(q.astype("int8").astype("bfloat16")) * f32(by_group(s)),
        [I4, S.astype("float16")],
        IN_GROUPS,
    ),
    "zero points": (
        lambda q, s, z: (f32(q) - f32(by_group(z))) * s,
        [U4, scales(N), Z],
        ("uint4", (1, N), (G, N)),
    ),
    "integer zero points": (
        lambda q, s, z: grouped(q.astype("int8") - by_group(z).astype("int8"), s),
        [U4, S, Z],
        ("uint4", (G, N), (G, N)),
    ),
    "an offset alone": (lambda q: -8 + f32(q), [U4], ("uint4", (1, 1), (1, 1))),
    "in a jit": (jax.jit(grouped), [I4, S], IN_GROUPS),
    "quantised in nested jits": (
        jax.jit(lambda w, s: grouped(jax.jit(lambda w: w.astype("int4"))(w), jnp.abs(s))),
        [f32(I4), S],
        IN_GROUPS,
    ),
    "gptq": (gptq, [WORDS, codes("int32", G, N // 8), S], ("uint4", (G, N), (G, N))),
    "words along rows": (
        lambda p, s: grouped(nibbles(p, 4 * jnp.arange(8, dtype="uint32"), 1), s),
        [codes("uint32", K, N // 8), S],
        ("uint4", (G, N)),
    ),
    "awq": (lambda p: f32(nibbles(p, AWQ_SHIFTS, 1)), [codes("int32", K, N // 8)], ("uint4",)),
    "awq in a jit": (
        jax.jit(lambda p: f32(nibbles(p, AWQ_SHIFTS, 1))),
        [codes("int32", K, N // 8)],
        ("uint4",),
    ),
    "bytes": (lambda p, s: grouped(paired(p & 15, p >> 4), s), [BYTES, S], ("uint4", (G, N))),
    "signed bytes": (lambda p: f32(paired(p << 4 >> 4, p >> 4)), [BYTES.view("int8")], ("int4",)),
    "halves": (lambda p: f32(jnp.concatenate([p & 15, p >> 4], 1)), [BYTES], ("uint4",)),
    "nibbles as floats": (
        lambda p: f32(paired(p & 15, p >> 4).astype("uint4").view("float4_e2m1fn")),
        [BYTES],
        ("float4_e2m1fn",),
    ),
    "mxfp4": (
        mxfp4,
        [codes("uint8", N, K // 2), scales(N, G).astype("float8_e8m0fnu")],
        ("float4_e2m1fn", (N, G)),
    ),
    # In these the values are what the program computes, and not what it starts from.
    "wrapped": (lambda q, z: f32(q - z), [U8, codes("uint8", N)], ("uint8",)),
    "wrapped by a cast": (lambda q: f32(q.astype("uint8")), [I4], ("uint8",)),
    "rounded again": (lambda q: f32(f32(q).astype("float8_e5m2")), [I8], ("float8_e5m2",)),
    "high nibble first": (lambda p: f32(paired(p >> 4, p & 15)), [BYTES], ("uint8",)),
}

NEAR_MISSES = {
    "a scale for each": (lambda q, s: f32(q) * s, [I4, scales(K, N)]),
    "scales in any order": (
        lambda q, s, groups: f32(q) * s[groups],
        [I4, S, jnp.arange(K) % G],
    ),
    "a sum after the scale": (lambda q, s: grouped(q, s) - s[0], [I4, S]),
    "subtracted from": (lambda q, s: s - f32(q), [I4, scales(N)]),
    "divided by": (lambda q, s: s / f32(q | 1), [I8, scales(N)]),
    "squared": (lambda q: f32(q) * f32(q), [I4]),
    "16 bits": (lambda q, s: f32(q) * s, [codes("int16") // 256, scales(N)]),
    "may wrap": (lambda q, z: f32(q.astype("int16") - z), [I8, codes("int16", N) // 256]),
    "unsigned": (lambda q: f32(q.astype("uint16") - 8) / 4096, [U4]),
    "a sign lost": (lambda q: f32(q.astype("uint16")) / 4096, [I4]),
    "truncated": (lambda q: f32(q.astype("int32")), [F8]),
    "truncated later": (lambda q: f32((f32(q) * 0.3).astype("int32")), [I8]),
    "as booleans": (lambda q: f32(q.astype(bool)), [I8]),
    "an integer product": (lambda q: f32(q.astype("int16") * 999) / 4096, [I8]),
    "rounded to 8 bits": (lambda q: f32(f32(q).astype("float8_e4m3fnuz")), [I8]),
    "a slice across blocks": (
        lambda q, s: (f32(q) * by_group(s))[8 : K + 8],
        [codes("int4", 2 * K, N), scales(2 * G, N)],
    ),
    "reversed nibbles": (
        lambda p: f32(nibbles(p, 28 - 4 * jnp.arange(8, dtype="int32"), 0)),
        [WORDS],
    ),
    "shifts that are computed": (lambda p, x: f32(nibbles(p, jnp.sort(x), 0)), [WORDS, AWQ_SHIFTS]),
    "overlapping fields": (lambda p: f32(nibbles(p, 2 * jnp.arange(8, dtype="int32"), 0)), [WORDS]),
    "half of each word": (
        lambda p: f32(nibbles(p, 4 * jnp.arange(4, dtype="int32"), 0)),
        [codes("int32", K // 4, N)],
    ),
    "fields of two words": (
        lambda p, r: f32(paired(p & 255, r >> 8)),
        [codes("uint16", K, N // 2), codes("uint16", K, N // 2, seed=1)],
    ),
    "only one field signed": (
        lambda p: f32(paired(p & 255, p >> 8)),
        [codes("int16", K, N // 2)],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_marked(name, check):
    weights, parts, marker = SPELLINGS[name]
    check(lambda x, *parts: x @ weights(*parts), [X, *parts], marker)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_marked(name, check):
    weights, parts = NEAR_MISSES[name]
    check(lambda x, *parts: x @ weights(*parts), [X, *parts])


def layer(x, q, s):
    return x @ grouped(q, s)


def test_both_operands_are_marked(check):
    def product(a, a_scales, b, b_scales):
        left = f32(a) * jnp.repeat(a_scales, GROUP, 1)
        return left @ (f32(b) * jnp.repeat(by_group(b_scales), 8, 1))

    operands = [codes("float8_e4m3fn", 3, K), scales(3, G), F8, scales(G, 2)]
    check(product, operands, ("float8_e4m3fn", (3, G)), ("float8_e4m3fn", (G, 2)))


def test_an_einsum_may_keep_the_groups(check):
    def product(x, q, s):
        return jnp.einsum("mgk,gkn->mn", x, f32(q) * s[:, None])

    check(product, [X.reshape(3, G, -1), I4.reshape(G, -1, N), S], ("int4", (G, 1, N)))


@pytest.mark.parametrize("path", [[(0, 1), (0, 1)], [(1, 2), (0, 1)]])
def test_an_einsum_may_take_the_scales(path):
    def product(x, q, s):
        return jnp.einsum("mgk,gkn,gn->mn", x, q, s, optimize=path)

    operands = [X.reshape(3, G, -1), I8.reshape(G, -1, N), S]
    assert_close_trees(jax.jit(on_host(product))(*operands), product(*operands), 1e-4)
    *_, (_, counts) = found(on_host(product), *operands)
    assert sorted(counts) == [1, G, N]


def block_sums(a, b, dtype="float32"):
    blocks = a.reshape(len(a), G, GROUP), b.reshape(G, GROUP, N)
    return jnp.einsum("mgk,gkn->gmn", *blocks, preferred_element_type=dtype)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("dtype", "sums"), [("int8", "int32"), ("float8_e4m3fn", "float32")])
@pytest.mark.parametrize("is_joined", [False, True])
def test_scales_may_follow_each_blocks_sum(rows, dtype, sums, is_joined, check):
    def product(a, a_scales, b, b_scales):
        sums_of_blocks = f32(block_sums(a, b, sums))
        left, right = a_scales.T[:, :, None], b_scales[:, None]
        return (
            (left * right) * sums_of_blocks if is_joined else sums_of_blocks * left * right
        ).sum(0)

    operands = [codes(dtype, rows, K), scales(rows, G), codes(dtype), S]
    check(product, operands, (dtype, (rows, G, 1)), (dtype, (G, 1, N)))


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: (block_sums(a, b) * scales(G, 3, N)).sum(0),
        lambda a, b: (block_sums(a, b) * S[:, None]).sum(1),
        lambda a, b: (block_sums(a, b) * S[:, None] + 1).sum(0),
        lambda a, b: (f32(block_sums(a, b, "int8")) * S[:, None]).sum(0),
        lambda a, b: ((y := block_sums(a, b) * S[:, None]).sum(0), y),
    ],
    ids=["a scale for each", "over rows", "a sum between", "wrapped", "the blocks are wanted"],
)
def test_other_sums_of_blocks_stay(product, check):
    check(product, [codes("int8", 3, K), I8], tolerance=1e-3)


@pytest.mark.parametrize("name", ["scaled_dot", "scaled_matmul"])
def test_the_scaled_products_of_jax_are_marked(name, check):
    if name == "scaled_matmul" and jax.__version_info__ < (0, 11):
        pytest.skip("this JAX cannot run scaled_matmul on a CPU")

    def product(a, b, a_scales, b_scales):
        if name == "scaled_matmul":
            return jax.nn.scaled_matmul(a, b, a_scales, b_scales)
        options = {
            "dimension_numbers": (((2,), (2,)), ((0,), (0,))),
            "preferred_element_type": "float32",
        }
        return lax.scaled_dot(a, b, lhs_scale=a_scales, rhs_scale=b_scales, **options)

    values = [codes("float8_e4m3fn", 2, x, K, seed=x) for x in (3, N)]
    exponents = [(32 * scales(2, x, 2)).astype("float8_e8m0fnu") for x in (3, N)]
    check(product, values + exponents, *(("float8_e4m3fn", (2, x, 2)) for x in (3, N)))


@pytest.mark.parametrize("scale", [1e3, 1e-8])
def test_the_scales_of_float16_blocks_may_be_beyond_its_range(scale):
    def product(x, b, s):
        return (block_sums(x, b.astype(x.dtype), "float16") * s).sum(0)

    operands = X.astype("float16"), I8, jnp.full((G, 1, N), scale, "float32")
    ours, plain = (jax.jit(x)(*operands) / scale for x in (on_host(product), product))
    assert_close_trees(ours, plain, 5e-3)


def test_a_float16_result_of_scaled_dot_is_not_rounded_to_bfloat16_first():
    def product(a, b, a_scales, b_scales):
        options = {"lhs_scale": a_scales, "rhs_scale": b_scales}
        return lax.scaled_dot(a, b, preferred_element_type="float16", **options)

    a, b = codes("float8_e4m3fn", 8, K), codes("float8_e4m3fn", seed=1)
    ones = (jnp.ones(x, "float8_e8m0fnu") for x in ((8, 2), (2, N)))
    np.testing.assert_allclose(
        jax.jit(on_host(product))(a, b, *ones), widened(a) @ widened(b), rtol=2**-10
    )


def test_experts_are_marked(check):
    def before(x, q, s, sizes):
        return jnp.tanh(lax.ragged_dot(x, jax.vmap(grouped)(q, s), sizes))

    def after(x, q, s, sizes):
        return lax.ragged_dot(x, f32(q), sizes) * jnp.take(s[:, 0], jnp.int32([0, 1, 1]), 0)

    operands = [X, codes("int4", 2, K, N), scales(2, G, N), jnp.int32([1, 2])]
    check(before, operands, ("int4", (2, G, N)))
    check(after, operands, ("int4",))


@pytest.mark.parametrize("name", ["reshaped", "gptq", "quantised in nested jits"])
def test_a_gated_pair_is_marked_and_fused(name, check):
    weights, parts, marker = SPELLINGS[name]

    def gated(x, gate, up):
        return jax.nn.silu(x @ weights(*gate)) * (x @ weights(*up))

    operands = [X, parts, [x[::-1] for x in parts]]
    check(gated, operands, marker, marker)
    (product,) = details(on_host(gated), *operands)
    assert "second product" in product


def test_a_gram_product_is_still_found():
    (product,) = jax_gemm.explain(on_host(lambda q: f32(q).T @ f32(q)))(I8).products
    assert "gram" in repr(product).lower()


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ((0, None, None), [IN_GROUPS]),
        ((0, 0, 0), [("int4", (2, G, N))]),
        ((0, 0, None), [("int4", (1, G, N))]),
        ((None, None, 0), []),
    ],
)
def test_under_vmap(axes, expected, check):
    pairs = zip((X, I4, S), axes, strict=True)
    operands = [x if at is None else jnp.stack([x, x[::-1]]) for x, at in pairs]
    check(jax.vmap(layer, axes), operands, *expected)
    inside = jax.jit(jax.vmap(on_host(layer), axes))(*operands)
    assert_close_trees(inside, jax.vmap(layer, axes)(*operands))


def looped(step, x, *stacks):
    return lax.scan(lambda x, each: (jnp.tanh(step(x, *each)), None), x, stacks)[0]


STACKED = [X, codes("int4", 2, K, K), scales(2, G, K)]
MODELS = {
    "one layer": lambda x, q, s: layer(x, q[0], s[0]),
    "in a jit": lambda x, q, s: jax.jit(layer)(x, q[0], s[0]),
    "widened outside a jit": lambda x, q, s: jax.jit(lambda x, w: x @ w)(x, grouped(q[0], s[0])),
    "scan": functools.partial(looped, layer),
    "scan of jits": functools.partial(looped, jax.jit(layer)),
    "scan of checkpoints": functools.partial(looped, jax.checkpoint(layer)),
    "widened before a scan": lambda x, q, s: looped(jnp.matmul, x, jax.vmap(grouped)(q, s)),
    "shared by a scan": lambda x, q, s: (lambda w: looped(lambda x, _: x @ w, x, jnp.arange(2)))(
        grouped(q[0], s[0])
    ),
}


def reads_marked_weights(function, *operands):
    """For each product with the weights, whether they come straight from a marker."""
    each = list(equations(jax.make_jaxpr(function)(*operands).jaxpr))
    marked = {x.outvars[0] for x in each if x.primitive is widened_p}
    products = [x for x in each if x.primitive in (product_p, shortcut_p)]
    return [var in marked for x in products for var in x.invars if var.aval.shape == (K, K)]


@pytest.mark.parametrize("name", MODELS)
def test_both_passes_read_the_narrow_weights(name, vouched):
    def loss(x, q, s):
        return jnp.sin(MODELS[name](x, q, s)).sum()

    step = jax.value_and_grad(loss, (0, 2))
    expected = jax.jit(step)(*STACKED)
    for program in on_host(step), jax.value_and_grad(on_host(loss), (0, 2)):
        assert_close_trees(jax.jit(program)(*STACKED), expected, 1e-4)
    with jax.disable_jit():
        assert_close_trees(on_host(step)(*STACKED), expected, 1e-4)
    assert len(vouched) >= 1
    forward, both = (reads_marked_weights(on_host(x), *STACKED) for x in (loss, jax.grad(loss)))
    assert forward == [True] and len(both) > 1 and all(both)


@each_kind
@pytest.mark.parametrize("split", [P(None, "y"), P("y", None)], ids=["columns", "groups"])
@pytest.mark.parametrize("name", ["reshaped", "repeated", "bytes", "gathered"])
def test_sharded_weights_are_marked(kind, split, name):
    def weights(q, s):
        if name == "repeated":
            return f32(q) * jnp.repeat(s, GROUP, 0, **placed(*split))
        if name == "gathered":
            gather = jax.reshard if placed() else lax.with_sharding_constraint
            return gather(grouped(q, s), P())
        return grouped(paired(q & 15, q >> 4) if name == "bytes" else q, s)

    def product(x, q, s):
        return jnp.matmul(x, weights(q, s), **placed())

    values = BYTES if name == "bytes" else I4
    with jax.set_mesh(make_mesh(kind)):
        x = jax.device_put(X, P(None, split[0]))
        operands = [x, *jax.device_put((values, S), split)]
        ((dtype, counts),) = found(on_host(product), *operands)
        assert dtype.endswith("int4") and math.prod(counts) == S.size
        expected = jax.jit(product)(*operands)
        assert_close_trees(jax.jit(on_host(product))(*operands), expected, 1e-4)


@each_kind
@pytest.mark.parametrize("split", [P(None, "y"), P("y", None)], ids=["columns", "groups"])
def test_sharded_blocks_become_one_product(kind, split):
    def product(a, b, s):
        return (block_sums(a, b) * s[:, None]).sum(0)

    with jax.set_mesh(make_mesh(kind)):
        operands = [jax.device_put(X, P(None, split[0])), *jax.device_put((I8, S), split)]
        actual = jax.jit(on_host(product))(*operands)
        assert_close_trees(actual, jax.jit(product)(*operands), 1e-4)
        assert not re.search(
            r"tensor<\d+x3x\d+xf32>", jax.jit(on_host(product)).lower(*operands).as_text()
        )


def test_weights_are_marked_in_a_shard_map():
    mesh = make_mesh("auto")
    specs = {"in_specs": (P(), P(None, "y"), P()), "out_specs": P(None, "y")}
    product, operands = jax.shard_map(layer, mesh=mesh, **specs), [X, I4, S[:, :1]]
    assert found(on_host(product), *operands) == [("int4", (G, 1))]
    assert_close_trees(jax.jit(on_host(product))(*operands), layer(*operands))


@pytest.mark.parametrize("name", ["reshaped", "gptq", "awq"])
def test_enable_considers_a_small_quantised_product(name, target, monkeypatch):
    weights, parts, marker = SPELLINGS[name]
    seen = []

    def takes_a_kernel(jaxpr, _):
        seen.extend(described(x) for x in equations(jaxpr) if x.primitive is widened_p)

    def product(x, *parts):
        return x @ weights(*parts)

    plain = lowered_text(product, X[:1], *parts)
    monkeypatch.setattr(enabling, "takes_a_kernel", takes_a_kernel)
    with jax_gemm.enable():
        assert lowered_text(product, X[:1], *parts) == plain
    assert seen == [marker]


def test_nothing_is_marked_where_only_xla_may_run():
    assert not found(native(layer, "xla"), X, I4, S)


def qwix():
    return pytest.importorskip("qwix", exc_type=ImportError)


def quantised_by_qwix(array, dtype, **options):
    return qwix().quantize(array.astype("bfloat16"), dtype, **options)


@pytest.mark.parametrize(
    ("dtype", "options", "marker"),
    [
        ("int4", {"tiled_axes": {0: 32}}, ("int4", (8, 128))),
        (
            "int4",
            {"tiled_axes": {0: 128}, "calibration_method": "minmax"},
            ("int4", (2, 128), (2, 128)),
        ),
        ("float8_e4m3fn", {"tiled_axes": {0: 64}}, ("float8_e4m3fn", (4, 128))),
    ],
)
def test_weights_from_qwix(dtype, options, marker, check):
    x, w = gaussian((3, 256), "bfloat16") / 16, gaussian((256, 128), seed=1)
    narrow = quantised_by_qwix(w, getattr(jnp, dtype), channelwise_axes=[1], **options)
    check(qwix().dot, [x, narrow], marker, tolerance=0.03)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_blocks_from_qwix(dtype, check):
    x, w = gaussian((3, 256)) / 16, gaussian((256, 384), seed=1)
    a = quantised_by_qwix(x, getattr(jnp, dtype), channelwise_axes=[0], tiled_axes={1: 128})
    b = quantised_by_qwix(w, getattr(jnp, dtype), tiled_axes={0: 128, 1: 128})
    expected = (dtype, (3, 2, 1)), (dtype, (2, 1, 3))
    check(qwix().dot, [a, b], *expected, tolerance=0.03)


def test_experts_from_qwix(check):
    x, w = X.astype("bfloat16"), gaussian((2, K, N))
    narrow = quantised_by_qwix(w, jnp.int4, channelwise_axes=[0, 2], tiled_axes={1: GROUP})
    operands = [x, narrow, jnp.int32([1, 2])]
    check(qwix().ragged_dot, operands, ("int4", (2, G, N)), tolerance=0.01)
