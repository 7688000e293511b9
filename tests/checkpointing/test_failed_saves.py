"""A save that the network spoils costs neither the later saves nor the export."""

from types import SimpleNamespace

import pytest

from kithara_lite.checkpointing import files
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows


def drop_the_connection():
    raise ConnectionError("reset by peer")


@pytest.mark.parametrize("failing_step", ["3", "5"], ids=["a periodic save", "the last save"])
def test_the_run_ends_saved_and_exported(failing_step, tmp_path, monkeypatch, capsys):
    write, to_fail = files.start_writing, {failing_step}

    def fail_once(folder, *arguments):
        if folder.name not in to_fail:
            return write(folder, *arguments)
        to_fail.clear()
        return SimpleNamespace(result=drop_the_connection)

    monkeypatch.setattr(files, "start_writing", fail_once)
    model = tiny_model(tmp_path / "model", num_hidden_layers=1)
    overrides = {"train.steps": 5, "checkpoint.every_steps": 3}
    assert make_trainer(tmp_path, model, uneven_rows(2), overrides).train().steps == 5
    assert f"Could not save step {failing_step}" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/5").is_dir() and (tmp_path / "run/model/config.json").exists()

    resumed = make_trainer(tmp_path, model, uneven_rows(2), overrides | {"train.steps": 6})
    monkeypatch.setattr(
        "kithara_lite.formats.loading.load_weights", None
    )  # a resume needs no pretrained weights
    assert resumed.train().steps == 6
