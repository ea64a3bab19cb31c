"""Writes the tables of performance.md and the README from the benchmark's JSON.

Usage: python docs/write_tables.py RESULTS...

A table is left as it is unless the results have all its rows.
"""

import functools
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from jax_gemm.bench.console import figure
from jax_gemm.bench.measure import Result
from jax_gemm.bench.workloads import DEFAULT_FAMILIES, FAMILIES, SHORT_NAMES, Workload

Results = Mapping[tuple[str, str], Result]  # by family and name
Rows = Iterator[Sequence[str]]

_HEADLINES = {
    "float32 at `highest`, 4096^3, with a sixth of the error": (
        ("accurate", "f32 highest 4096x4096x4096")
    ),
    "complex64 at `highest`, 4096^3": ("accurate", "c64 highest 4096x4096x4096"),
    "float64 8192^3": ("wide", "f64 8192x8192x8192"),
    "complex128 4096^3": ("wide", "c128 4096x4096x4096"),
    "complex64, 2^22 of 2x2": ("tiny", "c64 2^22 of 2x2x2"),
    "complex128, 2^20 of 3x3": ("tiny", "c128 2^20 of 3x3x3"),
    "complex64, a 4x4 gate on 2^26 amplitudes": ("skinny", "c64 highest 4x16777216x4"),
    "bfloat16 `gram` of 4096x16384": ("gram", "gram bf16 4096x4096x16384"),
    "int8 4096^3": ("integer", "int8 4096x4096x4096"),
    "bfloat16 4097^3": ("odd", "bf16 4097x4097x4097"),
    "bfloat16, 2^14 indexed pairs of 128x128": (
        ("indexed", "gather_matmul bf16 2^14 of 128x128x128 from 512")
    ),
    "bfloat16 `ragged_dot`, 49152x1408x2048 in 64 groups": (
        ("ragged", "ragged_dot bf16 49152x1408x2048 in 64 groups")
    ),
    "bfloat16 `gelu(x @ w + b)`, 16384x4096x1024, under `accelerate`": (
        ("fused", "bf16 gelu(x @ w + b), 16384x4096x1024")
    ),
    "int4 weights in groups of 128, 16x28672x8192": ("quantised", "int4 by 128, 16x28672x8192"),
    "block-scaled fp8, 8192^3": ("quantised", "fp8 blocks, 8192x8192x8192"),
    "the nearest of 4096 centres to 2^20 float32 points, in 8 MiB and not 16 GiB": (
        ("reduced", "f32 nearest centre, 1048576x4096x64")
    ),
    "a mixture-of-experts training step, under `accelerate`": (
        ("programs", "bf16 training step, 32 experts, 65536x1024x2048")
    ),
    "bfloat16 4096^3 (the default stays with XLA)": ("dense", "bf16 4096x4096x4096"),
}
_TINY_BAR = 0.85
_WITH_OWN_TABLES = ("programs", "context", "invariant", "mma")


def _measured(results: Results, family: str) -> list[Result]:
    return [results[family, row.name] for row in FAMILIES[family]]


def _products(results: Results, family: str) -> list[tuple[Workload, Result]]:
    return [(x, results[family, x.name]) for x in FAMILIES[family] if isinstance(x, Workload)]


def _headlines(results: Results) -> Rows:
    for label, key in _HEADLINES.items():
        x = results[key]
        ratio = figure(x.speedup, "{:.1f}x" if (x.speedup or 0) < 10 else "{:.0f}x")
        yield label, f"{x.ours_us:.0f}", figure(x.xla_us, "{:.0f}"), ratio


def _beside_xla(results: Results) -> Rows:
    for family in (x for x in DEFAULT_FAMILIES if x not in _WITH_OWN_TABLES):
        for x in _measured(results, family):
            rate = figure(x.tera_operations, "({:.1f} TOP/s)")
            share = f"{x.share_of_limit:.0%} of {x.limit}" if x.limit else rate
            ran, default = f"`{x.implementation}`", f"`{x.default}`"
            yield family, x.workload, ran, *x.time_cells(), share, x.wall_cell(), default


def _rivals(results: Results) -> Rows:
    for row, x in _products(results, "ragged"):
        if row.operation == "ragged_dot":
            times = (x.ours_us, x.rivals_us.get("torch"), x.rivals_us.get("Pallas"))
            yield str(row.groups), *(figure(us, "{:.1f}") for us in times)


def _mma(results: Results) -> Rows:
    for x in _measured(results, "mma"):
        rate, cutlass = figure(x.tera_operations, "{:.0f}"), x.rivals_us.get("cutlass")
        yield x.workload, f"`{x.implementation}`", *x.time_cells(), rate, figure(cutlass, "{:.1f}")


def _programs(family: str, results: Results) -> Rows:
    for x in _measured(results, family):
        yield x.workload, *x.time_cells(), _memory(x)


def _quantised(results: Results) -> Rows:
    for x in _measured(results, "quantised"):
        rivals = ", ".join(f"{name} {us:.1f}" for name, us in x.rivals_us.items())
        error = figure(x.error_ratio, "{:.2f}")
        yield x.workload, _kernels(x), *x.time_cells(), error, rivals or "-"


def _layers(results: Results) -> Rows:
    for x in _measured(results, "layers"):
        rate, torch = figure(x.tera_operations, "{:.0f}"), x.rivals_us.get("torch")
        ours, alone, _ = x.time_cells()
        yield x.workload, ours, rate, alone, _memory(x), figure(torch, "{:.1f}")


def _memory(result: Result) -> str:
    return " / ".join(f"{size / 2**20:.0f}" for size in result.temporary_bytes or ())


def _kernels(result: Result) -> str:
    return ", ".join(f"`{name}`" for name in result.implementation.split(", "))


def _libraries(results: Results) -> Rows:
    for x in _measured(results, "libraries"):
        walls = x.ours_wall_us, x.xla_wall_us or 0
        yield (
            x.workload,
            _kernels(x),
            " / ".join(f"{us / 1000:.1f}" for us in walls),
            f"{walls[1] / walls[0]:.2f}x",
            figure(x.speedup, "{:.2f}x"),
            " / ".join(f"{seconds:.1f}" for seconds in x.cold_seconds or ()),
        )


def _invariance(results: Results) -> Rows:
    """In this family the library's own default stands in XLA's place."""
    cells: dict[str, list[str]] = {}
    for row, x in _products(results, "invariant"):
        kind = " ".join(filter(None, (SHORT_NAMES[row.dtype], row.precision)))
        cost = figure(x.speedup and 1 / x.speedup, "{:.2f}x")
        cells.setdefault(kind, [kind]).extend([" / ".join(x.time_cells()[:2]), cost])
    yield from cells.values()


def _tiny_sizes(results: Results) -> Rows:
    groups: dict[tuple[bool, str], list[tuple[float, str]]] = {}
    for row, x in _products(results, "tiny-sizes"):
        key = max(row.m, row.n, row.k) > 32, SHORT_NAMES[row.dtype]
        groups.setdefault(key, []).append((x.share_of_limit or 0, f"{row.m}x{row.n}x{row.k}"))
    for (is_large, dtype), shares in sorted(groups.items(), key=lambda item: item[0][0]):
        short = sum(share < _TINY_BAR for share, _ in shares)
        yield (
            *(dtype, "33 to 64" if is_large else "2 to 32"),
            f"{statistics.median(share for share, _ in shares):.0%}",
            "{:.1%} at {}".format(*min(shares)),
            f"{short} of {len(shares)}",
        )


# For each page, how each table's line of headings starts, and its rows.
TABLES: dict[str, dict[str, Callable[[Results], Rows]]] = {
    "README.md": {"| product | jax_gemm, us |": _headlines},
    "docs/performance.md": {
        "| family | workload": _beside_xla,
        "| groups | ours, us |": _rivals,
        "| on the mma loop |": _mma,
        "| program | ours, us |": functools.partial(_programs, "programs"),
        "| among neighbours | ours, us |": functools.partial(_programs, "context"),
        "| quantised, M x N x K |": _quantised,
        "| reduced, M x N x K |": functools.partial(_programs, "reduced"),
        "| expert layer |": _layers,
        "| library and program |": _libraries,
        "| type | 4096^3: invariant": _invariance,
        "| type | sides | median |": _tiny_sizes,
    },
}


def read(paths: Sequence[Path]) -> tuple[set[str], Results]:
    """The cards and versions that the runs were on, and their rows."""
    machines, results = set(), {}
    for path in paths:
        run = json.loads(path.read_text())
        machines |= {run["device"], f"JAX {run['jax']}"}
        for row in run["rows"]:
            family, result = row.pop("family"), Result(**row)
            if not result.correct:
                sys.exit(f"{path}: the result of {result.workload} was wrong.")
            results[family, result.workload] = result
    return machines, results


def with_rows(page: str, headings: str, rows: Rows) -> str:
    (body,) = re.finditer(rf"^{re.escape(headings)}.*\n\|-.*\n((?:\|.*\n)*)", page, re.M)
    lines = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return page[: body.start(1)] + lines + page[body.end(1) :]


def write(root: Path, paths: Sequence[Path]) -> None:
    machines, results = read(paths)
    pages = {name: (root / name).read_text() for name in TABLES}
    for name, page in pages.items():
        if unnamed := [x for x in machines if x not in page]:
            sys.exit(f"{name} does not say that its figures are from {unnamed[0]}. Edit it first.")
    for name, page in pages.items():
        for headings, rows_of in TABLES[name].items():
            try:
                page = with_rows(page, headings, rows_of(results))
            except KeyError as missing:
                print(f"{name}: '{headings}' is left as it is, for want of the row {missing}.")
        (root / name).write_text(page)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    write(Path(__file__).parent.parent, [Path(x) for x in sys.argv[1:]])
