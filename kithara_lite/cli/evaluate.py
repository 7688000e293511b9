"""`kithara-lite evaluate`."""

import argparse
import math
import re
from typing import Any

from kithara_lite.config.evaluation_schema import EvaluationConfig
from kithara_lite.config.loading import load_section
from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.reporting.records import STDERR, format_score
from kithara_lite.scoring.scorers import BUILT_IN

TAKES_CONFIG = True
_TASK_OPTIONS = ("include_path", "limit", "num_fewshot", "chat")


class _Names(argparse.Action):
    """Takes several words, each of which may be several names with commas, and hands overrides back."""

    def __call__(self, parser: Any, args: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        overrides = [word for word in words if re.match(r"[\w.]+=", word)]
        rest = [word for word in words if word not in overrides]
        lists = ([word] if word.startswith("format:") else word.split(",") for word in rest)
        if not (names := [name.strip() for one in lists for name in one if name.strip()]):
            parser.error(f"{flag} needs a name.")
        setattr(args, self.dest, [*getattr(args, self.dest), *names])
        args.overrides = [*getattr(args, "overrides", []), *overrides]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"action": _Names, "nargs": "+", "default": []}
    parser.add_argument(
        "--metric", **names, help=f"in place of evaluation.metrics: {', '.join(BUILT_IN)} or file.py:function"
    )
    parser.add_argument(
        "--predictions", metavar="FILE", help="a new .jsonl file, with a line for each answer"
    )
    tasks = parser.add_argument_group("lm-eval, in place of data.eval")
    tasks.add_argument("--tasks", **names, metavar="TASK", help="its tasks' names, or paths of YAML files")
    tasks.add_argument("--include-path", metavar="DIR", help="a folder of your own tasks, to name in --tasks")
    tasks.add_argument("--limit", type=int, metavar="N", help="score only the first N rows of each task")
    tasks.add_argument("--num-fewshot", type=int, metavar="N", help="examples before each question")
    tasks.add_argument("--chat", action="store_true", default=None, help="ask in the model's chat template")


def run(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _TASK_OPTIONS if getattr(args, name) is not None}
    if options and not args.tasks:
        raise UserError(f"--{next(iter(options)).replace('_', '-')} works only with --tasks.")
    result = _tasks(args, options) if args.tasks else _held_out(args)
    for name, value in result.items():
        if name + STDERR in result:
            say(f"{name if args.tasks else _label(name)}: {format_score(result, name)}")
        elif value is not None and not name.endswith(STDERR):
            say(f"{_label(name)}: {round(value, 4):,}")
    return result


def _label(name: str) -> str:
    return name[:1].upper() + name[1:].replace("_", " ")


def _tasks(args: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    if args.metric or args.predictions is not None:
        raise UserError("--metric and --predictions are for data.eval. Run --tasks apart.")
    from kithara_lite.api.evaluation import evaluate_tasks

    return evaluate_tasks(args.config, args.overrides, args.tasks, **options)


def _held_out(args: argparse.Namespace) -> dict[str, Any]:
    config = args.config
    if config.data.eval is None:
        raise UserError("data.eval is not set. Give it a file, or a fraction of data.train: data.eval=0.1")
    metrics = args.metric or config.evaluation.metrics
    keys = {"metrics": metrics, "max_new_tokens": config.evaluation.max_new_tokens}
    settings = load_section(EvaluationConfig, keys, "--metric")
    from kithara_lite.api.evaluation import evaluate_run

    scores = evaluate_run(config, args.overrides, settings, args.predictions)
    is_token_loss = config.train.objective == "sft"
    perplexity = math.exp(scores["loss"]) if is_token_loss and scores["loss"] < 700 else None
    return {"loss": None, "perplexity": perplexity, "tokens": None} | scores
