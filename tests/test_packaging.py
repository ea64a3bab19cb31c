"""The package runs outside the checkout however it is installed."""

import subprocess
import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.packaging

USE_EVERYTHING = """
    import jax, jax.numpy as jnp, jax_gemm
    from jax_gemm.runtime import compiler, extension

    x = jnp.ones((4, 8, 8), "bfloat16")
    assert (jax_gemm.matmul(x, x, implementation="host") == 8).all()
    for name in ("naive", "tiny", "hopper"):
        traced = jax.jit(lambda x: jax_gemm.matmul(x, x, implementation=name)).trace(x)
        assert f"jax_gemm_{name}" in traced.lower(lowering_platforms=("cuda",)).as_text()
    print(jax_gemm.__file__, extension.native.__file__, compiler.kernel_directory(), sep="\\n")
"""


def run_module(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def wheel_from_the_sdist(folder):
    run_module("build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_the_sdist, git_url])
def test_install(tmp_path, source):
    site, requirement = tmp_path / "site", source(tmp_path / "dist")
    run_module("pip", "install", "--quiet", "--no-deps", "--target", site, requirement)
    # An editable install of the checkout would otherwise be found first.
    only_the_new_copy = """
    import sys
    sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
    """
    paths = run_python(
        only_the_new_copy + USE_EVERYTHING,
        cwd=tmp_path,
        PYTHONPATH=str(site),
        JAX_PLATFORMS="cpu",
        JAX_GEMM_TARGET="sm_90",
        JAX_GEMM_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert [path.startswith(str(site)) for path in paths.splitlines()] == [True] * 3
