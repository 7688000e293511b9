from pathlib import Path

from kithara_lite.config.loading import load_config
from kithara_lite.scoring.scorers import load_scorers
from tests.support.stand_in_cloud import launch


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


def test_a_teacher_in_a_local_folder_is_refused(capsys):
    Path("teacher").mkdir()
    assert launch("tpu-vm", "train.objective=distill", "distill.teacher=teacher", "--skip-checks") == 2
    assert "distill.teacher is the local folder" in capsys.readouterr().err
