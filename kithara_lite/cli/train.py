"""`kithara-lite train`."""

import argparse
from typing import Any

TAKES_CONFIG = True
RUN_AGAIN = 75  # EX_TEMPFAIL: saved and stopped early, so a scheduler should run the same command again


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The config says everything."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    from kithara_lite.data.from_config import check_training_files

    check_training_files(args.config)  # before the seconds that importing JAX takes

    from kithara_lite.api.run import PAUSED
    from kithara_lite.api.trainer import Trainer
    from kithara_lite.training.stopping import process_start

    trainer = Trainer.from_config(args.config)
    trainer._run.started, trainer._run.model_is_wanted = process_start(), False
    result = trainer.train()
    if result.stop_reason in PAUSED:
        raise SystemExit(RUN_AGAIN)
    return {
        "steps": result.steps,
        "loss": result.loss,
        "eval_loss": result.eval_loss,
        "output_dir": result.output_dir,
        "export_dir": result.export_dir,
    }
