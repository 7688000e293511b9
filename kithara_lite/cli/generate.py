"""`kithara-lite generate`."""

import argparse
from collections.abc import Iterator
from typing import Any

from kithara_lite.console import say
from kithara_lite.errors import UserError

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", action="append", help="raw text, unless --chat is given; repeatable")
    asked.add_argument(
        "--column",
        action="append",
        metavar="NAME=TEXT",
        help="fill the prompt template that the model was trained with; once for each of its columns",
    )
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the chat template")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 100")
    parser.add_argument("--temperature", type=float, help="sample at this temperature (default: greedy)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest that sum to P")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument(
        "--stop-token-id", type=int, action="append", metavar="ID", help="stop at this token too; repeatable"
    )


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    asked = args.prompt or _row(args.column)
    from kithara_lite.api.from_config import insisted_keys, open_run, restore_run_or_base

    model = open_run(args.config)
    codec = model._codec(insisted=insisted_keys(args.config, args.overrides))
    prompts = codec.encode(asked, args.chat)
    restore_run_or_base(model)
    answers = model.generate(
        prompts,
        stop_token_ids=[*model._stop_ids(), *(args.stop_token_id or ())],
        strip_prompt=True,
        return_decoded=False,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    for prompt, token_ids in zip(prompts, answers, strict=True):
        text = codec.decode(prompt, token_ids, strip_prompt=True, skip_special_tokens=True)
        say(text)
        yield {"text": text, "token_ids": token_ids}


def _row(columns: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for column in columns:
        name, equals, text = column.partition("=")
        if not equals or name in row:
            raise UserError(f"--column {column}: give each column once, as NAME=TEXT.")
        row[name] = text
    return row
