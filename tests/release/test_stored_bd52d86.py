"""What commit bd52d86 stored opens whole, and goes on as it did there. Never remake the stored files."""

import json
import shutil
from pathlib import Path

import pytest

from kithara_lite import Callback, Trainer
from kithara_lite.cli.main import main

STORED = Path(__file__).with_name("stored_bd52d86")
RESULTS = json.loads((STORED / "results.json").read_text())
TOLERANCE = 5e-5


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


class Start(Callback):
    def on_start(self, run):
        self.step = run.first_step


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    "config", [f"configs/{name}.yaml" for name in RESULTS["runs"]] + ["runs/auto_batch/config.yaml"]
)
def test_a_run_resumes_with_the_values_that_it_began_with(config):
    expected, start = RESULTS["runs"][Path(config).parts[1].removesuffix(".yaml")], Start()
    result = Trainer.from_config(config, callbacks=[start]).train()
    assert (start.step, result.steps) == (expected["stopped_at"], expected["steps"])
    for key, curve in expected["curves"].items():
        found = {str(record["step"]): record[key] for record in result.history if key in record}
        assert found == pytest.approx(curve, abs=TOLERANCE), key
    exported = json.loads(Path(result.export_dir, "generation_config.json").read_text())
    assert exported["eos_token_id"] == expected["stop_ids"]
    if "reward" in expected["curves"]:  # the round that was cut short isn't written twice
        steps = [line["step"] for line in lines_of(Path(result.output_dir, "rollouts.jsonl"))]
        assert steps == sorted([1, 3, 5, 7] * 8)


def test_a_run_that_cut_an_example_can_be_resumed_twice():
    class StopAtOnce(Callback):
        def on_step(self, record):
            return True

    Trainer.from_config("configs/unset.yaml", ["train.epochs=2"], callbacks=[StopAtOnce()]).train()
    assert Trainer.from_config("configs/unset.yaml").train().steps == 2 * RESULTS["runs"]["unset"]["steps"]


@pytest.mark.parametrize("line", RESULTS["answers"])
def test_a_part_written_answer_file_is_finished(line):
    path = Path(line.split()[-1])
    whole_lines = path.read_text().rpartition("\n")[0]
    assert main(line.split()) == 0
    assert path.read_text().startswith(whole_lines)
    for key in ("index", "prompt_ids", "token_ids"):
        assert [one[key] for one in lines_of(path)] == [one[key] for one in RESULTS["answers"][line]]
