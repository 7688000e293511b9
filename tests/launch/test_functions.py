from pathlib import Path

import pytest

from kithara_lite.config.loading import load_config
from kithara_lite.scoring.scorers import load_scorers
from tests.support.data import make_tokenizer
from tests.support.stand_in_cloud import launch
from tests.support.tiny_models import tiny_model


def test_the_files_of_metrics_and_rewards_travel_with_what_they_import(monkeypatch, capsys):
    Path("code").mkdir()
    Path("code/mine.py").write_text("import json\nfrom carried_along import VALUE\nf = g = lambda: VALUE\n")
    Path("code/carried_along.py").write_text("VALUE = 7\n")
    Path("code/private.py").write_text("")
    keys = ["train.objective=grpo", "grpo.rewards=[code/mine.py:f]", "data.eval=0.5", "--skip-checks"]
    assert launch("tpu-vm", *keys, "evaluation.metrics=[absent.py:g]") == 2
    assert "There is no file absent.py" in capsys.readouterr().err
    assert launch("tpu-vm", *keys, "evaluation.metrics=[accuracy, code/mine.py:g]") == 0
    monkeypatch.chdir(next(Path("out").rglob("launch_data")).parent)
    config = load_config("config.yaml")
    reward, _, metric = load_scorers(config.grpo.rewards + config.evaluation.metrics, "")
    assert reward.function() == 7 and reward.function is metric.function
    assert not list(Path().rglob("private.py"))


def test_the_packages_that_a_reward_imports_are_required():
    Path("mine.py").write_text("import json\nfrom pytest import approx\n")
    assert launch("tpu-vm", "train.objective=grpo", "grpo.rewards=[mine.py:approx]", "--skip-checks") == 0
    assert f"pytest=={pytest.__version__}" in next(Path("out").rglob("requirements.txt")).read_text().split()


def test_a_misspelt_reward_is_refused(capsys):
    Path("mine.py").write_text("shows_working = len\n")
    assert launch("tpu-vm", "train.objective=grpo", "grpo.rewards=[mine.py:shows_workng]") == 2
    assert "Did you mean shows_working" in capsys.readouterr().err


def test_a_teacher_with_another_tokenizer_is_refused(capsys):
    make_tokenizer().save_pretrained(tiny_model(Path("teacher").absolute(), num_hidden_layers=1))
    assert launch("slurm", "train.objective=distill", "distill.teacher=teacher") == 2
    assert "distill.teacher has another tokenizer" in capsys.readouterr().err


def test_a_teacher_in_a_local_folder_is_refused(capsys):
    Path("teacher").mkdir()
    assert launch("tpu-vm", "train.objective=distill", "distill.teacher=teacher", "--skip-checks") == 2
    assert "distill.teacher is the local folder" in capsys.readouterr().err
