"""Draws speedups.svg from the first table of performance.md. Needs the `plot` extra."""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent


def first_table(page: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    headings, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in itertools.takewhile(bool, lines)
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def draw(rows: list[dict[str, str]], path: Path) -> None:
    families = list(dict.fromkeys(row["family"] for row in rows))
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    for is_default, label, colour in (
        (False, "only on request", "tab:gray"),
        (True, "the default", "tab:blue"),
    ):
        chosen = [row for row in rows if (row["kernel"] == row["default"]) == is_default]
        ratios = [float(row["ratio"].removesuffix("x")) for row in chosen]
        heights = [families.index(row["family"]) for row in chosen]
        axes.plot(ratios, heights, "o", color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed, as a multiple of XLA's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(loc="center right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_gemm"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(first_table((DOCS / "performance.md").read_text()), DOCS / "speedups.svg")
