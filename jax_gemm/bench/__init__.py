"""Speed beside XLA: `python -m jax_gemm bench`."""
