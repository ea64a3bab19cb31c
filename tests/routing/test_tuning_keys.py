"""The keys of stored tunings. Users' files hold them, so none of these may ever change."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from narrow_support import quantized_spec
from support import spec

import jax_gemm
from jax_gemm.routing import tunings

F32, BF16, INT8, C64 = (spec(x, 64, 64) for x in ("float32", "bfloat16", "int8", "complex64"))
STACK, INDEX = spec("float32", 4, 64, 64), spec("int32", 4)
SQUARE = "m=64:64,0,64 n=64:0,1,1 k=64:1,64,0"
BY_ITSELF = "m=64:64,0,64 n=64:0,64,1 k=64:1,1,0"
STACKS = "b=4:4096,0,0 b=4:0,4096,0 b=4:0,0,4096"


def gemm(**scalars):
    return lambda a, b, c: jax_gemm.gemm(a, b, c, **scalars)


@pytest.mark.parametrize(
    ("function", "operands", "words"),
    [
        (jnp.matmul, (F32, F32), SQUARE),
        (jnp.matmul, (STACK, STACK), f"b=4:4096,4096,4096 {SQUARE}"),
        (lambda a: jnp.matmul(a, a, precision="highest"), [F32], f"{SQUARE} highest"),
        (lambda a, b: a.conj() @ b, (C64, C64), f"{SQUARE} conjugated-a"),
        (lambda a, b: (2 * a) @ b, (F32, F32), f"{SQUARE} computed-a"),
        (lambda a, b: a @ jnp.exp(b), (F32, F32), f"{SQUARE} computed-b wide-b"),
        (lambda a, b: a @ b.astype(a.dtype), (F32, INT8), f"{SQUARE} computed-b b-from=int8"),
        (jnp.matmul, (BF16, INT8), f"{SQUARE} converted b-from=int8"),
        (
            jax_gemm.matmul,
            (BF16, quantized_spec((64, 64), "int4", (32, 1))),
            f"{SQUARE} computed-b b-codes=int4:32",
        ),
        (lambda a, b: (a @ b).max(), (F32, F32), f"{SQUARE} then=reduced"),
        (lambda a, b: 2 * jax_gemm.matmul(a, b)[::-1], (F32, F32), f"{SQUARE} then=mapped"),
        (lambda a, b: 2 * (a @ b), (F32, F32), f"{SQUARE} then=scaled"),
        (lambda a, b: 2 * (a @ b), (F32, F32), f"{SQUARE} epilogue=simple"),
        (lambda a, b: jax.nn.gelu(a @ b + b[0]), (BF16, BF16), f"{SQUARE} epilogue=tanh"),
        (lambda a, b: jax.nn.gelu(b[0] + a @ b), (BF16, BF16), f"{SQUARE} epilogue=tanh"),
        (
            lambda a, b, c: (y := jnp.exp(a @ b), jnp.tanh(y) + c),
            [BF16] * 3,
            f"{SQUARE} epilogue=exp,tanh reads=bfloat16 stores=bfloat16",
        ),
        (lambda a, b, c: (a @ b) * (a @ c), [BF16] * 3, f"{SQUARE} epilogue=simple gated"),
        (jax_gemm.gram, [F32], f"{BY_ITSELF} gram"),
        (
            lambda a: a @ a.T,
            [spec("float32", 4096, 4096)],
            f"{BY_ITSELF.replace('64', '4096')} gram recognised",
        ),
        (gemm(beta=1), [F32] * 3, f"{SQUARE} scaled addend foldable"),
        (
            lambda a, alpha: jax_gemm.gemm(a, a, alpha=alpha),
            (F32, spec("float32")),
            f"{SQUARE} scaled maybe-zero",
        ),
        (lambda a, b, i: a[i] @ b, (STACK, STACK, INDEX), f"{STACKS} {SQUARE} pairs=4 indexed-a"),
        (
            lambda a, b, i: jnp.zeros_like(a).at[i].add(a @ b),
            (STACK, STACK, INDEX),
            f"{STACKS} {SQUARE} pairs=4 summed recognised",
        ),
        (lax.ragged_dot, (F32, STACK, INDEX), f"b=4:0,4096,0 {SQUARE} ragged"),
        (lambda a: jax_gemm.matmul(a, a, batch_invariant=True), [F32], f"{SQUARE} invariant"),
        (lambda a: jax_gemm.matmul(a, a, implementation="simt"), [F32], f"{SQUARE} among=simt"),
    ],
)
def test_a_key(target, function, operands, words):
    with tunings.surveying({}) as survey:
        jax_gemm.explain(jax_gemm.accelerate(function))(*operands)
    assert " ".join([*[operands[0].dtype.name] * 3, words]) in survey.met
