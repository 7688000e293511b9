"""`kithara-lite train`."""

import argparse
from collections.abc import Iterator
from typing import Any

from kithara_lite.cli.main import RUN_AGAIN

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The config says everything."""


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from kithara_lite.data.from_config import check_training_files

    check_training_files(args.config)  # before the seconds that importing JAX takes

    from kithara_lite.api.from_config import open_training
    from kithara_lite.objectives import objective_from_config
    from kithara_lite.training.loop import PAUSED
    from kithara_lite.training.stopping import process_start

    _, begin = open_training(args.config, objective_from_config(args.config))
    result = begin().train([], started=process_start(), wants_model=False)
    yield {
        "steps": result.steps,
        "stop_reason": result.stop_reason,
        "saved_step": result.saved_step,
        "loss": result.loss,
        "eval_loss": result.eval_loss,
        "output_dir": result.output_dir,
        "export_dir": result.export_dir,
    }
    if result.stop_reason in PAUSED:
        raise SystemExit(RUN_AGAIN)
