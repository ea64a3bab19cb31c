"""`info`, the examples, and the code in the README, the docs and the docstrings."""

import doctest
import inspect
import re

import pytest
from support import ROOT, run_python

import jax_gemm
from jax_gemm.__main__ import main


def run_example(name, platform, *arguments):
    setup = f"import runpy, sys; sys.path.append('examples'); sys.argv[1:] = {arguments}"
    code = f"runpy.run_path('examples/{name}.py', run_name='__main__')"
    return run_python(f"{setup}; {code}", JAX_PLATFORMS=platform)


def test_info(capsys, target):
    target("sm_86")
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["tiny"] == "ready for sm_86"
    assert lines["hopper"].startswith("unavailable: it needs a Hopper GPU")
    assert lines["split"] == lines["mma"] == "ready for sm_86"
    assert lines["cutlass"] == "ready for sm_86"
    assert lines["NVRTC"].startswith("13.")


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", "host"), pytest.param("cuda", "tiny", marks=[pytest.mark.gpu, pytest.mark.heavy])],
)
def test_the_demo(platform, expected):
    output = run_example("su3_plaquettes", platform)
    assert f"ran on: {expected}\n" in output
    assert "matches jnp.matmul" in output
    assert (" ms" in output, output.count("tiny: estimated") == 9) == (
        platform == "cuda",
        platform == "cpu",
    )


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("cpu", ["xla", "host"]),
        pytest.param(
            "cuda",
            ["xla", "naive", "simt", "half", "cutlass", "cublas", "hopper"],
            marks=[pytest.mark.gpu, pytest.mark.hopper, pytest.mark.heavy],
        ),
    ],
)
def test_the_comparison_of_implementations(platform, expected):
    rows = re.findall(r"^(\w+) +[\d.]+ +[\d.]+ +(\S+)$", run_example("six_ways", platform), re.M)
    assert [name for name, _ in rows] == expected
    assert all(0 < float(error) < (0.02 if name == "half" else 0.001) for name, error in rows)


@pytest.mark.parametrize(
    ("example", "kernel"),
    [
        ("quantum_circuit", "skinny"),
        ("gaussian_process", "split"),
        ("density_matrix", "residue"),
        ("mixture_of_experts", "hopper"),
        ("adapter_decoding", "skinny"),
    ],
)
@pytest.mark.parametrize(
    "platform",
    ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper, pytest.mark.heavy])],
)
def test_the_examples_that_check_their_answers(platform, example, kernel):
    output = run_example(example, platform)
    assert f"ran on: {'host' if platform == 'cpu' else kernel}\n" in output
    assert output.endswith("the answer is right\n")


@pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.heavy])]
)
def test_k_means_draws_its_clusters(platform, tmp_path):
    path = tmp_path / "clusters.png"
    assert run_example("k_means", platform, str(path)).endswith("the answer is right\n")
    assert path.read_bytes().startswith(b"\x89PNG")


def require_model(repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(repository, "config.json")
    except OSError:
        pytest.skip("needs the Hugging Face hub")


def test_a_pretrained_model_in_int4_loses_little():
    require_model("openai-community/gpt2")
    output = run_example("gpt2_int4", "cpu")
    before, after = map(float, re.findall(r"loss (\S+)", output))
    assert 2 < before < 4 and after != before
    assert output.endswith("the int4 model is nearly as good\n")


def test_a_pretrained_model_gives_the_same_tokens():
    require_model("distilbert/distilgpt2")
    output = run_example("distilgpt2", "cpu")
    assert "ran on: host\n" in output and output.endswith("the tokens are the same\n")


def examples_in(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    return examples


def test_the_readme_example():
    (example,) = examples_in("README.md")
    assert "complex64[1048576,3,3]" in run_python(example, JAX_PLATFORMS="cpu")


def test_the_example_of_enable_reaches_into_jax(target, capsys):
    exec(examples_in("docs/enable.md")[0], {})
    output = capsys.readouterr().out
    assert "a chain of 2 products" in output and "takes 1 of 1 call" in output


def test_the_example_of_accelerate_fuses(target, capsys):
    exec(examples_in("docs/accelerate.md")[0], {})
    assert re.search(r"hopper .*\n.*\n.*fused with .*tanh", capsys.readouterr().out)


@pytest.mark.parametrize("page", ["blas", "ragged", "quantized"])
def test_the_examples_of_a_page_print_what_they_say(capsys, page):
    for example in examples_in(f"docs/{page}.md"):
        exec(example, {})
        assert capsys.readouterr().out == example.split("  # ")[-1]


@pytest.mark.parametrize("name", jax_gemm.__all__)
def test_docstring_examples(name):
    outcome = doctest.testmod(inspect.getmodule(getattr(jax_gemm, name)))
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_the_example_of_explain_folds_its_loop(target, capsys):
    exec(examples_in("docs/explain.md")[0], {})
    assert re.search(r"% +12 +\w+ .*<string>:\d+\n", capsys.readouterr().out)
