"""`kithara-lite configs`: list the shipped recipes, or print one."""

import argparse
from pathlib import Path
from typing import Any

from kithara_lite.console import say
from kithara_lite.errors import UserError, suggest

TAKES_CONFIG = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="the recipe to print")


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    from kithara_lite.config.loading import recipes

    shipped = recipes()
    if args.name is None:
        listing = [{"name": path.name, "summary": _summary(path)} for path in shipped.values()]
        width = max(len(entry["name"]) for entry in listing)
        for entry in listing:
            say(f"{entry['name']:<{width}}  {entry['summary']}")
        return listing
    stem = args.name.removesuffix(".yaml")
    if stem not in shipped:
        raise UserError(f"There is no recipe {args.name}. {suggest(stem, shipped)}")
    text = shipped[stem].read_text(encoding="utf-8")
    say(text.removesuffix("\n"))
    return [{"name": shipped[stem].name, "summary": _summary(shipped[stem]), "yaml": text}]


def _summary(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#")), "")
