"""Runs a kernel one row past the end of its buffers, to show that memcheck.sh can fail."""

import jax
import numpy as np
from support import dense_problem, spec

from jax_gemm.implementations import naive
from jax_gemm.runtime import discovery
from jax_gemm.runtime.custom_call import run_plan

five_rows = naive.plan(dense_problem("float32", 5, 4, 4), discovery.find_gpu())
product = jax.jit(lambda a: run_plan("naive", five_rows, [a, a], [spec("float32", 4, 4)])[0])
product(np.ones((4, 4), "float32")).block_until_ready()
