"""`kithara-lite evaluate`."""

import argparse
import math
from typing import Any

from kithara_lite.console import say
from kithara_lite.errors import UserError

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exact-match",
        action="store_true",
        help="also answer each prompt, and compare with its answer but for white space at the ends",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.config.data.eval is None:
        raise UserError("data.eval is not set. Give it a file, or a fraction of data.train: data.eval=0.1")
    from kithara_lite.api.from_config import evaluate_run

    scores = evaluate_run(args.config, args.exact_match, args.overrides)
    is_token_loss = args.config.train.objective == "sft"
    perplexity = math.exp(scores["loss"]) if is_token_loss and scores["loss"] < 700 else None
    result = {"loss": None, "perplexity": perplexity, "tokens": None, "exact_match": None} | scores
    for name, value in result.items():
        if value is not None:
            say(f"{name.replace('_', ' ').capitalize()}: {round(value, 4):,}")
    return result
