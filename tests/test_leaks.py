"""Many calls and many shapes leave no host memory behind, once JAX's caches are cleared."""

import ctypes
import gc
import sys

import jax
import numpy as np
import pytest
from support import ROOT, matmul_on, run_python

LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("first_unused", 4 * ctypes.c_size_t),
        ("mapped_bytes", ctypes.c_size_t),
        ("second_unused", 2 * ctypes.c_size_t),
        ("heap_bytes", ctypes.c_size_t),
        ("last_unused", 2 * ctypes.c_size_t),
    )


def in_use():
    """Bytes from malloc, and Python's own blocks."""
    jax.clear_caches()
    # JAX 0.10 also keeps this record of every shape that any jitted function has seen.
    getattr(sys.modules["jax._src.pjit"], "_seen_qdds", {}).clear()
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return np.array([info.heap_bytes + info.mapped_bytes, sys.getallocatedblocks()])


def left_by_each(row_counts):
    matmul = matmul_on("host")
    before = in_use()
    for rows in row_counts:
        matmul(np.ones((rows, 2), "float32"), np.ones((2, 3), "float32")).block_until_ready()
    return (in_use() - before) / len(row_counts)


def check_what_is_left():
    for row_counts, most_bytes in (
        (np.ones(10_000, int), 20),  # the smallest allocation takes 32
        (np.arange(2, 502), 4096),  # XLA itself keeps about 2 KiB of each compilation
    ):
        # A leak shows in every round, and what is set up once does not.
        rounds = [left_by_each(part) for part in np.split(row_counts, 5)]
        heap_bytes, blocks = np.median(rounds, axis=0)
        assert heap_bytes < most_bytes and blocks < 1, rounds


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
def test_nothing_leaks():
    """In a process of its own, where nothing that other tests left can be freed meanwhile."""
    check = "import test_leaks; test_leaks.check_what_is_left()"
    run_python(check, cwd=ROOT / "tests", JAX_PLATFORMS="cpu")
