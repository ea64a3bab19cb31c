"""`accelerate` and `enable` find quantised operands in plain code, and mark nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, native
from jax import lax
from jax.extend import core
from support import gaussian, widened

from jax_gemm.ops.widened_primitive import widened_p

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


def markers(jaxpr):
    for eqn in jaxpr.eqns:
        yield from [eqn] if eqn.primitive is widened_p else ()
        for inner in core.jaxprs_in_params(eqn.params):
            yield from markers(inner)


def described(eqn):
    values, *others = (x.aval for x in eqn.invars[1:])
    return values.dtype.name, *(x.shape for x in others)


def found(function, *operands):
    """For each marker, the type of the values and the shapes of the other parts."""
    return [described(x) for x in markers(jax.make_jaxpr(function)(*operands).jaxpr)]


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

    monkeypatch.setattr(widened_p, "impl", checked)
    return seen


@pytest.fixture
def check(vouched):
    def check(function, operands, *expected, tolerance=1e-4):
        ours, plain = on_host(function), jax.jit(function)(*operands)
        assert found(ours, *operands) == list(expected)
        assert_close_trees(jax.jit(ours)(*operands), plain, tolerance)
        with jax.disable_jit():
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
IN_GROUPS = ("int4", (G, N))

# For each, how the weights are made, from what, and the marker that they get.
SPELLINGS = {
    "bare": (f32, [I8], ("int8",)),
    "not even cast": (lambda q: q, [I8], ("int8",)),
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
