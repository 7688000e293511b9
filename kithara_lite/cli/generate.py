"""`kithara-lite generate`."""

import argparse
from typing import Any

from kithara_lite.console import say

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, help="raw text, unless --chat is given")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the chat template")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 100")
    parser.add_argument("--temperature", type=float, help="sample at this temperature (default: greedy)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest that sum to P")
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument(
        "--stop-token-id", type=int, action="append", metavar="ID", help="stop at this token too; repeatable"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from kithara_lite.api.from_config import restore_run_or_base
    from kithara_lite.api.model import Model

    model = Model(args.config)
    restore_run_or_base(model, args.config)
    codec = model._codec()
    [prompt] = codec.encode(args.prompt, args.chat)
    [token_ids] = model.generate(
        prompt,
        stop_token_ids=[*model._stop_ids(), *(args.stop_token_id or ())],
        strip_prompt=True,
        return_decoded=False,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    text = codec.decode(prompt, token_ids, strip_prompt=True, skip_special_tokens=True)
    say(text)
    return {"text": text, "token_ids": token_ids}
