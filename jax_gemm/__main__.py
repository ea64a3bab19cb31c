"""The command line: `python -m jax_gemm info` and `python -m jax_gemm bench`."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from jax_gemm import info
from jax_gemm.bench.run import plot, run
from jax_gemm.bench.workloads import DEFAULT_FAMILIES, FAMILIES


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_gemm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="what was found on this machine, and how to mend the rest")
    bench = commands.add_parser("bench", help="check results, and time them beside XLA")
    bench.add_argument(
        "families",
        nargs="*",
        metavar="family",
        help=f"any of {', '.join(FAMILIES)} (default: {' '.join(DEFAULT_FAMILIES)})",
    )
    bench.add_argument("--rounds", type=int, default=9, help="timed rounds a row (default: 9)")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    bench.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw float32 speed against error instead, as .svg or .png",
    )
    arguments = parser.parse_args(argv)

    if arguments.command == "info":
        print(info.describe())
        return 0
    if unknown := [family for family in arguments.families if family not in FAMILIES]:
        bench.error(f"unknown family {unknown[0]!r}: choose from {', '.join(FAMILIES)}")
    if arguments.rounds < 1:
        bench.error("--rounds must be at least 1")
    if arguments.plot:
        if arguments.families:
            bench.error("--plot takes no family")
        if arguments.plot.suffix not in (".svg", ".png") or not arguments.plot.parent.is_dir():
            bench.error("--plot needs a file that ends in .svg or .png, in a folder that exists")
        if importlib.util.find_spec("matplotlib") is None:
            bench.error("--plot needs matplotlib: install jax_gemm with its plot extra")
        return plot(arguments.plot, arguments.rounds, arguments.json)
    return run(arguments.families or DEFAULT_FAMILIES, arguments.rounds, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
