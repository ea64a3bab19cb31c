"""GPT-2 in plain JAX, for distilgpt2.py and gpt2_int4.py."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Weights = dict[str, Any]
HEADS = 12


def load(repository: str) -> tuple[Weights, Any]:
    """The weights and the tokenizer, from Hugging Face or the folder that is the first argument."""
    files = ["model.safetensors", "tokenizer.json"]
    given = sys.argv[1:] or [snapshot_download(repository, allow_patterns=files)]
    stored, vocabulary = (str(Path(given[0], name)) for name in files)
    weights = {x.removeprefix("transformer."): jnp.asarray(y) for x, y in load_file(stored).items()}
    return weights, Tokenizer.from_file(vocabulary).compile()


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


def hidden_states(weights: Weights, tokens: jax.Array) -> jax.Array:
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for name in (f"h.{layer}" for layer in range(sum("ln_1.bias" in x for x in weights))):
        x += attention(weights, f"{name}.attn", normalised(weights, f"{name}.ln_1", x))
        hidden = dense(weights, f"{name}.mlp.c_fc", normalised(weights, f"{name}.ln_2", x))
        x += dense(weights, f"{name}.mlp.c_proj", jax.nn.gelu(hidden))
    return normalised(weights, "ln_f", x)


def next_token(weights: Weights, tokens: jax.Array, last: jax.Array) -> jax.Array:
    """The likeliest token after `tokens[last]`. Those beyond it are padding."""
    return jnp.argmax(weights["wte.weight"] @ hidden_states(weights, tokens)[last])


def generate(
    step: Callable[..., jax.Array], weights: Weights, prompt: list[int], count: int
) -> list[int]:
    tokens = np.pad(prompt, (0, count))
    for place in range(len(prompt), len(tokens)):
        tokens[place] = step(weights, tokens, place - 1)
    return tokens.tolist()
