"""`kithara-lite sweep`."""

import argparse
from typing import Any

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="a config key and its values; with several, every combination (default: six learning rates)",
    )
    parser.add_argument("--whole-runs", action="store_true", help="drop no trial early")


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    from kithara_lite.config.sweep import read_varied, trial_configs
    from kithara_lite.data.from_config import check_training_files

    varied = read_varied(args.vary, args.overrides)
    for _, config in trial_configs(args.config, varied):  # before the seconds that importing JAX takes
        check_training_files(config)

    from kithara_lite.api.sweep import Sweep
    from kithara_lite.training.stopping import process_start

    return Sweep(args.config, varied, not args.whole_runs, process_start()).run()
