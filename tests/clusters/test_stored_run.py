"""`stored_run` is a finished run of 7 steps as release 0.1.0 left it, but for its report. Never remake it:
what users stored must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

from kithara_lite import Trainer
from kithara_lite.cli.main import main
from tests.support.small_runs import assert_same_run

CONFIG = "run/config.yaml"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_run"), tmp_path / "copy"))


def test_it_is_known_to_be_finished(capsys):
    assert main(["train", "--config", CONFIG]) == 0
    assert "This run finished at step 7" in capsys.readouterr().out


@pytest.mark.parametrize("source", [[], ["model.adapter=run/adapter", "output_dir=none"]])
def test_its_checkpoint_and_its_adapter_give_its_last_held_out_loss(source, capsys):
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert main(["evaluate", "--config", CONFIG, "--json", *source]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(last["eval_loss"], abs=1e-5)


def test_it_trains_on_as_a_run_started_today_does(capsys):
    Trainer.from_config(CONFIG, {"train.steps": 12}).train()
    assert "Resuming from step 7 of 12" in capsys.readouterr().out
    Trainer.from_config(CONFIG, {"train.steps": 12, "output_dir": "today"}).train()
    assert_same_run("run", "today", tolerance=1e-5)
