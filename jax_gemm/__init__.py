"""Matrix products for JAX that run on tuned CUDA kernels where XLA is slow."""

from jax_gemm import checkpoint_policies
from jax_gemm.cross_entropy import linear_cross_entropy
from jax_gemm.experts import expert_mlp
from jax_gemm.export import export_checks
from jax_gemm.ops.dot_general import dot_general
from jax_gemm.ops.einsum import einsum
from jax_gemm.ops.gather_matmul import gather_matmul
from jax_gemm.ops.gemm import gemm
from jax_gemm.ops.gram import gram
from jax_gemm.ops.matmul import matmul
from jax_gemm.ops.quantize import quantize
from jax_gemm.ops.quantized import Quantized
from jax_gemm.ops.ragged_dot import ragged_dot, ragged_dot_general
from jax_gemm.ops.to_complex import to_complex
from jax_gemm.reports.explain import explain
from jax_gemm.reports.tune import tune
from jax_gemm.rewriting.accelerate import accelerate
from jax_gemm.rewriting.enabling import disable, enable

__all__ = [
    "Quantized",
    "accelerate",
    "checkpoint_policies",
    "disable",
    "dot_general",
    "einsum",
    "enable",
    "expert_mlp",
    "explain",
    "export_checks",
    "gather_matmul",
    "gemm",
    "gram",
    "linear_cross_entropy",
    "matmul",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "to_complex",
    "tune",
]
