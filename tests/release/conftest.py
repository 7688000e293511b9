import json
import shutil
from pathlib import Path

import pytest

from kithara_lite.cli.main import main


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Paths in the stored configs are relative, and resuming writes to the run's folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "copy"))


@pytest.fixture
def command(capsys):
    """Runs a command line that must succeed, and returns its JSON."""

    def run(*words):
        capsys.readouterr()
        status = main([*words, "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run
