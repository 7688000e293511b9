"""`kithara-lite compare`."""

import argparse
from collections.abc import Iterator
from typing import Any

from kithara_lite import storage
from kithara_lite.console import printable, say, warn
from kithara_lite.errors import UserError

TAKES_CONFIG = False
_WIDEST_CELL = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="two or more runs' folders, local or gs://")
    parser.add_argument(
        "--output", default="compare.html", metavar="FILE", help="the page of curves (default: compare.html)"
    )


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from kithara_lite.reporting import comparison
    from kithara_lite.reporting.page import shortened

    if len(args.runs) < 2:
        raise UserError("compare takes two or more runs: kithara-lite compare runs/a runs/b")
    runs = [comparison.StoredRun.read(folder) for folder in args.runs]
    earlier = storage.read_if_there(args.output)
    if earlier is not None and f"</style>\n\n<title>{comparison.TITLE}</title>".encode() not in earlier:
        raise UserError(
            f"{args.output} is already there, and compare didn't write it. Give another --output."
        )
    storage.write_whole(storage.resolve(args.output), comparison.comparison_page(runs))

    results, settings = comparison.result_rows(runs), comparison.setting_rows(runs)
    table = [["", *(printable(run.name) for run in runs)]]
    table += [[shortened(printable(cell), _WIDEST_CELL) for cell in row] for row in results + settings]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        line = "".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        say("\n" * (number == len(results) + 1) + line, "bold" if number == 0 else None)
    say(("" if settings else "\nThe configs are the same.") + f"\nCurves: {args.output}")
    if caution := comparison.caution(runs):
        warn(caution)
    keys = comparison.differences(runs)
    for one in runs:
        yield {"run": one.name, **one.figures(), "config": {key: one.settings.get(key) for key in keys}}
