"""Rounds GPT-2's layers to int4, gives its loss on a text before and after, and generates with it.

The weights and the tokenizer come from Hugging Face (openai-community/gpt2, MIT, 550 MB), or from a
folder that is given as the argument. The model is unchanged: `x @ w` takes a `Quantized`.
"""

import sys

import jax
import jax.numpy as jnp
from gpt2_model import Weights, generate, hidden_states, load, next_token

import jax_gemm

GROUP = 32  # terms of each sum that share a scale
MOST_ADDED_LOSS = 0.25
PROMPT = "A matrix is"
TEXT = (
    "A language model spends most of its time multiplying a few rows of numbers by a very large "
    "matrix. When it writes one word at a time, the arithmetic is cheap, and the real cost is "
    "reading the matrix from memory. If each weight is stored in four bits instead of sixteen, "
    "there is a quarter as much to read. The price is a small error in every weight. Most of these "
    "errors cancel each other out, so the model gives almost the same answers as it did before. To "
    "keep them small, the weights are divided into short groups, and each group has its own scale."
)


def in_int4(name: str, array: jax.Array) -> jax.Array | jax_gemm.Quantized:
    """The embeddings, which are also the last layer, keep their type."""
    if name.startswith("h.") and array.ndim == 2:
        return jax_gemm.quantize(array, jnp.int4, (GROUP, 1), zero_points=True)
    return array


@jax.jit
@jax_gemm.accelerate
def loss(weights: Weights, tokens: jax.Array) -> jax.Array:
    logits = hidden_states(weights, tokens[:-1]) @ weights["wte.weight"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).mean()


def mebibytes_in_layers(weights: Weights) -> float:
    matrices = [x for name, x in weights.items() if name.startswith("h.") and x.ndim == 2]
    return (
        sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(matrices)) / 2**23
    )


def main() -> None:
    weights, tokenizer = load("openai-community/gpt2")
    narrow = {name: in_int4(name, array) for name, array in weights.items()}
    tokens = jnp.array(list(tokenizer.encode(TEXT).ids))
    losses = [float(loss(each, tokens)) for each in (weights, narrow)]
    for name, each, value in zip(("float32", "int4"), (weights, narrow), losses, strict=True):
        print(f"{name:8} {mebibytes_in_layers(each):4.0f} MiB in the layers, loss {value:.3f}")

    step, prompt = jax.jit(jax_gemm.accelerate(next_token)), list(tokenizer.encode(PROMPT).ids)
    count = 40 if jax.default_backend() == "gpu" else 12
    print(repr(tokenizer.decode(generate(step, narrow, prompt, count))))
    if not losses[1] < losses[0] + MOST_ADDED_LOSS:
        sys.exit("the int4 model is much worse")
    print("the int4 model is nearly as good")


if __name__ == "__main__":
    main()
