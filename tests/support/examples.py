"""Runs the scripts in examples/."""

import runpy
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, **options):
    """Run it in this process, and return its variables."""
    arguments = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    with mock.patch.object(sys, "argv", [name, *arguments]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")
