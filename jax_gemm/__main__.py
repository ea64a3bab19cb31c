"""The command line: `python -m jax_gemm info` and `python -m jax_gemm bench`."""

import argparse
import sys
from collections.abc import Sequence

from jax_gemm import info
from jax_gemm.bench.run import run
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
    arguments = parser.parse_args(argv)

    if arguments.command == "info":
        print(info.describe())
        return 0
    if unknown := [family for family in arguments.families if family not in FAMILIES]:
        bench.error(f"unknown family {unknown[0]!r}: choose from {', '.join(FAMILIES)}")
    if arguments.rounds < 1:
        bench.error("--rounds must be at least 1")
    return run(arguments.families or DEFAULT_FAMILIES, arguments.rounds, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
