"""Matrix products for JAX that run on tuned CUDA kernels where XLA is slow."""

from jax_gemm.explain import explain
from jax_gemm.ops.dot_general import dot_general
from jax_gemm.ops.einsum import einsum
from jax_gemm.ops.matmul import matmul

__all__ = ["dot_general", "einsum", "explain", "matmul"]
