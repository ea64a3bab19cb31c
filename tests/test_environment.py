"""Machines with something missing."""

import subprocess
import types

import jax
import pytest
from support import lowered_text, matmul_on, operations, run_python, spec

import jax_gemm
from jax_gemm.runtime import discovery
from jax_gemm.runtime.extension import native

STACK = spec("complex64", 2**20, 3, 3)
NO_CUDA_WHEELS = "import sys; sys.modules['cuda'] = None"


def test_the_module_links_no_cuda_library():
    libraries = subprocess.run(["ldd", native.__file__], capture_output=True, text=True).stdout
    assert "libc.so" in libraries
    assert not [name for name in ("libcu", "libnv") if name in libraries]


def test_without_nvrtc_the_default_warns_once_and_a_name_raises():
    output = run_python(
        f"""
        {NO_CUDA_WHEELS}
        import warnings, jax, jax_gemm, jax_gemm.info

        def lower(batch, **options):
            x = jax.ShapeDtypeStruct((batch, 3, 3), "complex64")
            traced = jax.jit(lambda x: jax_gemm.matmul(x, x, **options)).trace(x)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert all("stablehlo.dot_general" in lower(batch) for batch in (2**20, 2**21))
        print(*(f"warning: {{each.message}}" for each in caught), sep="\\n")
        try:
            lower(9, implementation="tiny")
        except ValueError as error:
            print("error:", error)
        print(jax_gemm.info.describe())
        """,
        JAX_GEMM_TARGET="sm_90",
        JAX_PLATFORMS="cpu",
    )
    for start in ("warning:", "error:", "NVRTC", "tiny"):
        (line,) = [line for line in output.splitlines() if line.startswith(start)]
        assert "NVRTC is not available" in line
        assert "[cuda13]" in line


def test_a_jaxlib_older_than_the_build_is_a_clear_error():
    output = run_python("""
        import jax, jaxlib
        jaxlib.__version__ = "0.9.2"
        try:
            import jax_gemm
        except ImportError as error:
            print(error)
    """)
    assert f"built against jaxlib {native.jaxlib_version}" in output
    assert "older jaxlib 0.9.2" in output


@pytest.mark.parametrize(
    ("capabilities", "cause"),
    [
        ([], "JAX_GEMM_TARGET does not name one"),
        (["7.5"], "needs sm_80 or newer, and this GPU is sm_75"),
        (["9.0", "8.6"], "different architectures"),
        (["99.0"], "does not know sm_990"),
    ],
)
@pytest.mark.filterwarnings("ignore:jax_gemm leaves every product to XLA")
def test_gpus_that_we_cannot_serve(monkeypatch, capabilities, cause):
    sizes = {"core_count": 40, "shared_memory_per_block_optin": 65536}
    gpus = [
        types.SimpleNamespace(device_kind="GPU", compute_capability=each, **sizes)
        for each in capabilities
    ]
    monkeypatch.setattr(discovery, "jax", types.SimpleNamespace(local_devices=lambda backend: gpus))
    assert operations(lowered_text(jax_gemm.matmul, STACK, STACK)) == ["dot_general"]
    with pytest.raises(ValueError, match=cause):
        lowered_text(matmul_on("native"), STACK, STACK)


@pytest.mark.gpu
def test_the_gpu_is_described():
    gpu = discovery.find_gpu()
    assert gpu.name == jax.devices("cuda")[0].device_kind
    assert gpu.capability >= 80
    assert gpu.multiprocessors > 0
    assert gpu.shared_bytes >= 64 * 1024
