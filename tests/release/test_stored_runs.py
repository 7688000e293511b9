"""What release 0.1.0 stored opens whole, and goes on as it did there. Never remake the stored files."""

import json
from pathlib import Path

import numpy as np
import pytest

from kithara_lite import Callback, Model, Trainer
from kithara_lite.cli.main import main
from tests.release import custom_runs

RESULTS = json.loads((Path(__file__).with_name("stored") / "results.json").read_text())
TOLERANCE = 5e-5


class Start(Callback):
    def on_start(self, run):
        self.step = run.first_step


def assert_resumed(start, result, expected):
    assert (start.step, result.steps, result.stop_reason) == (expected["stopped_at"], 7, "finished")
    for key, curve in expected["curves"].items():
        found = {str(record["step"]): record[key] for record in result.history if key in record}
        assert found == pytest.approx(curve, abs=TOLERANCE), key


@pytest.mark.parametrize(
    "config",
    [f"configs/{name}.yaml" for name in RESULTS["runs"]] + ["runs/dpo_from_adapter/config.yaml"],
)
def test_a_run_resumes_on_the_same_losses(config):
    expected, start = RESULTS["runs"][Path(config).parts[1].removesuffix(".yaml")], Start()
    result = Trainer.from_config(config, callbacks=[start]).train()
    assert_resumed(start, result, expected)
    assert [[one.prompt, one.expected, one.before] for one in result.samples] == expected["samples"]
    assert all(isinstance(one.after, str) for one in result.samples)
    assert list(Path(result.export_dir).glob("*.safetensors"))


@pytest.mark.parametrize("library", RESULTS["custom"])
def test_a_custom_model_resumes_on_the_same_losses(library):
    start = Start()
    assert_resumed(start, custom_runs.trainer(library, [start]).train(), RESULTS["custom"][library])


@pytest.mark.parametrize("line", RESULTS["evaluations"])
def test_a_checkpoint_or_an_export_gives_its_loss(line, command):
    loss = command("evaluate", "--config", *line.split())["loss"]
    assert loss == pytest.approx(RESULTS["evaluations"][line], abs=TOLERANCE)


@pytest.mark.parametrize("family", RESULTS["logits"])
def test_a_family_gives_the_same_logits(family):
    logits = Model.from_preset(f"models/{family}", precision="float32").logits(RESULTS["token_ids"])
    np.testing.assert_allclose(logits[0, :, ::48], RESULTS["logits"][family], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", RESULTS["logits"])
def test_a_family_keeps_its_fingerprint(family, command):
    assert command("export", "--config", f"families/{family}/config.yaml", "--to", "out")["step"] == 1


def test_a_checkpoint_is_held_to_its_fingerprint(capsys):
    config = Path("models/llama/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 1e-4}))
    assert main(["export", "--config", "families/llama/config.yaml", "--to", "out"]) == 2
    assert RESULTS["fingerprints"]["llama"] in capsys.readouterr().err
