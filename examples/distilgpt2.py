"""Generates text with a pretrained DistilGPT2, written in plain JAX, with and without `accelerate`.

The weights and the tokenizer come from Hugging Face (distilbert/distilgpt2, Apache-2.0, 350 MB), or
from a folder that is given as the argument. Checks that both runs give the same tokens.
"""

import sys

import jax
import numpy as np
from gpt2_model import generate, load, next_token

import jax_gemm

PROMPT = "The fastest way to multiply"


def main() -> None:
    weights, tokenizer = load("distilbert/distilgpt2")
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
