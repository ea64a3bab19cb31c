"""What the benchmark prints: results on standard output, and progress on standard error."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

NO_GPU = "No GPU: shrunken rows run on `host`. The times say nothing of the kernels."


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def figure(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first two columns are names, and the rest mostly figures."""
    table = Table(*headings[:2], box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings[2:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 160)  # a narrower table would cut figures short
    console.print(table)


def exit_status(wrong: Sequence[str]) -> int:
    if wrong:
        progress(f"Wrong results: {', '.join(wrong)}")
    return 1 if wrong else 0
