"""The command line, the example, and the code in the README and the docstrings."""

import doctest
import inspect
import json
import re

import numpy as np
import pytest
from support import ROOT, run_python

import jax_gemm
from jax_gemm.__main__ import main
from jax_gemm.bench import checks, measure_program, operations, timing, workloads


@pytest.fixture
def one_row(monkeypatch):
    row = workloads.Workload("tiny", "complex64", 3, 4, 5, batch=64, b_transposed=True)
    monkeypatch.setitem(workloads.FAMILIES, "tiny", [row])
    monkeypatch.setattr(timing, "on_gpu", lambda: False)


def run_example(name, platform):
    code = f"import runpy; runpy.run_path('examples/{name}.py', run_name='__main__')"
    return run_python(code, JAX_PLATFORMS=platform)


def test_info(capsys, target):
    target("sm_86")
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["tiny"] == "ready for sm_86"
    assert lines["hopper"].startswith("unavailable: it needs a Hopper GPU")
    assert lines["split"].startswith("unavailable: it needs a Hopper GPU")
    assert lines["cutlass"] == "ready for sm_86"
    assert lines["NVRTC"].startswith("13.")


def test_bench_prints_json_and_keeps_progress_apart(capsys, one_row):
    assert main(["bench", "tiny", "--json", "--rounds", "1"]) == 0
    printed = capsys.readouterr()
    (row,) = json.loads(printed.out)["rows"]
    assert row["correct"]
    assert row["speedup"] == pytest.approx(row["xla_us"] / row["ours_us"])
    assert "timed 1/1" in printed.err


def test_bench_fails_on_a_wrong_result(capsys, one_row, monkeypatch):
    def last_element_wrong(a, b, **options):
        return jax_gemm.matmul(a, b, **options).at[-1, -1, -1].add(0.001)

    monkeypatch.setattr(operations, "matmul", last_element_wrong)
    assert main(["bench", "tiny", "--rounds", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("wrong", [65, 63, 0])
def test_the_benchmark_check_sees_a_dropped_term(dtype, wrong):
    ones = np.ones((1, 2, 64), dtype)
    result = np.full((1, 2, 2), 64, dtype)
    assert checks.is_correct(ones, ones.mT, result)
    result[0, 1, 1] = wrong
    assert not checks.is_correct(ones, ones.mT, result)


@pytest.mark.parametrize(
    "family",
    ["integer", "accurate", "guarded", "gram", "gemm", "indexed", "invariant", "to-complex"],
)
def test_bench_checks_every_kind_of_row(capsys, monkeypatch, family):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", family, "--rounds", "1"]) == 0
    for name in ("matmul", "gram", "gemm", "gather_matmul", "to_complex"):
        right = getattr(operations, name)
        monkeypatch.setattr(operations, name, lambda *x, f=right, **y: f(*x, **y)[..., ::-1])
    capsys.readouterr()
    assert main(["bench", family, "--rounds", "1", "--json"]) == 1
    assert not any(row["correct"] for row in json.loads(capsys.readouterr().out)["rows"])


def test_the_benchmark_check_refuses_nan():
    ones = np.ones((1, 1, 1))
    assert not checks.is_correct(ones, ones, np.nan * ones)


def test_bench_draws_speed_against_error(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "--plot", str(tmp_path / "plot.svg"), "--rounds", "1", "--json"]) == 0
    points = json.loads(capsys.readouterr().out)["points"]
    assert len(points) == 6
    for point in points:
        assert point["method"] in (tmp_path / "plot.svg").read_text()
        assert 0 < point["gaussian_error"] < 1e-4


@pytest.mark.parametrize("arguments", [["plot.txt"], ["no/such/plot.svg"], ["plot.svg", "tiny"]])
def test_bench_refuses_a_plot_that_it_cannot_draw(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["bench", "--plot", *arguments])
    assert "error: --plot" in capsys.readouterr().err


def test_bench_names_the_families_when_given_another(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "huge"])
    assert "unknown family 'huge': choose from tiny" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", "host"), pytest.param("cuda", "tiny", marks=[pytest.mark.gpu, pytest.mark.heavy])],
)
def test_the_demo(platform, expected):
    output = run_example("su3_plaquettes", platform)
    assert f"ran on: {expected}\n" in output
    assert "matches jnp.matmul" in output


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


def test_a_pretrained_model_gives_the_same_tokens():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    output = run_example("distilgpt2", "cpu")
    assert "ran on: host\n" in output and output.endswith("the tokens are the same\n")


def test_bench_checks_programs(capsys, monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "fused", "programs", "--rounds", "1"]) == 0

    def of_halved_operands(function, **_):
        return lambda *operands: function(*(x / 2 for x in operands))

    monkeypatch.setattr(measure_program, "accelerate", of_halved_operands)
    capsys.readouterr()
    assert main(["bench", "fused", "--rounds", "1", "--json"]) == 1
    assert not any(row["correct"] for row in json.loads(capsys.readouterr().out)["rows"])


def test_the_readme_example():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "complex64[1048576,3,3]" in run_python(example, JAX_PLATFORMS="cpu")


def test_the_examples_of_the_blas_page_print_what_they_say(capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/blas.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out == example.split("  # ")[-1]


@pytest.mark.parametrize("name", jax_gemm.__all__)
def test_docstring_examples(name):
    outcome = doctest.testmod(inspect.getmodule(getattr(jax_gemm, name)))
    assert outcome.attempted > 0
    assert outcome.failed == 0
