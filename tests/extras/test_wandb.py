import pytest

from kithara_lite.reporting.sinks import WeightsAndBiases
from tests.support.made_up_run import evaluation, feed, run_info, update


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for switch in ("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "DISABLE_GIT", "SILENT"):
        monkeypatch.setenv(f"WANDB_{switch}", "true")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_a_resume_continues_the_same_run_and_a_new_start_does_not(wandb, tmp_path):
    ids = []
    for first_step in (0, 2, 0):
        sink = WeightsAndBiases("project", tmp_path / "run", {"train": {"steps": 10 + first_step}})
        step = first_step + 1
        feed(sink, run_info(first_step), [update(step), evaluation(step, 2.5)])
        run = wandb.run
        assert run.offline and run.config["train"] == {"steps": 10 + first_step}
        assert [run.summary[key] for key in ("step", "train/loss", "eval/loss")] == [step, 4 / step, 2.5]
        ids.append(run.id)
        sink.close()
    assert ids[0] == ids[1] != ids[2]
    assert list((tmp_path / "run" / "wandb").glob(f"offline-run-*-{ids[0]}/*.wandb"))
