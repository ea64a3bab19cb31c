"""Generates text with a pretrained DistilGPT2, written in plain JAX, with and without `accelerate`.

The weights and the tokenizer come from Hugging Face (distilbert/distilgpt2, Apache-2.0, 350 MB), or
from a folder that is given as the argument. Checks that both runs give the same tokens.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_gemm

Weights = dict[str, jax.Array]
LAYERS, HEADS = 6, 12
PROMPT = "The fastest way to multiply"


def normalised(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attention(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    heads = dense(weights, f"{name}.c_attn", x).reshape(len(x), 3, HEADS, -1)
    query, key, value = jnp.unstack(heads, axis=1)
    scores = jnp.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("hqk,khd->qhd", shares, value).reshape(x.shape)
    return dense(weights, f"{name}.c_proj", mixed)


def next_token(weights: Weights, tokens: jax.Array, last: jax.Array) -> jax.Array:
    """The likeliest token after `tokens[last]`. Those beyond it are padding."""
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for name in (f"h.{layer}" for layer in range(LAYERS)):
        x += attention(weights, f"{name}.attn", normalised(weights, f"{name}.ln_1", x))
        hidden = dense(weights, f"{name}.mlp.c_fc", normalised(weights, f"{name}.ln_2", x))
        x += dense(weights, f"{name}.mlp.c_proj", jax.nn.gelu(hidden))
    return jnp.argmax(weights["wte.weight"] @ normalised(weights, "ln_f", x[last]))


def generate(
    step: Callable[..., jax.Array], weights: Weights, prompt: list[int], count: int
) -> list[int]:
    tokens = np.pad(prompt, (0, count))
    for place in range(len(prompt), len(tokens)):
        tokens[place] = step(weights, tokens, place - 1)
    return tokens.tolist()


def main() -> None:
    files = ["model.safetensors", "tokenizer.json"]
    given = sys.argv[1:] or [snapshot_download("distilbert/distilgpt2", allow_patterns=files)]
    stored, vocabulary = (str(Path(given[0], name)) for name in files)
    weights = {x.removeprefix("transformer."): jnp.asarray(y) for x, y in load_file(stored).items()}
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    prompt = list(tokenizer.encode(PROMPT).ids)

    # On a CPU the default would leave everything to XLA, and our own loops there are slow.
    on_gpu = jax.default_backend() == "gpu"
    accelerated = jax_gemm.accelerate(next_token, implementation=None if on_gpu else "native")
    count = 40 if on_gpu else 3
    with jax.default_matmul_precision("highest"):
        report = jax_gemm.explain(accelerated)(weights, np.pad(prompt, (0, count)), np.array(0))
        plain, ours = (
            generate(jax.jit(f), weights, prompt, count) for f in (next_token, accelerated)
        )

    print("ran on:", ", ".join(sorted({product.implementation for product in report.products})))
    print(f"plain JAX:   {tokenizer.decode(plain)!r}\naccelerated: {tokenizer.decode(ours)!r}")
    if ours != plain:
        sys.exit("the tokens differ")
    print("the tokens are the same")


if __name__ == "__main__":
    main()
