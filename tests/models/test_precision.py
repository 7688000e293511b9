from types import SimpleNamespace

import pytest

from kithara_lite import Model
from kithara_lite.models.precision import resolve_precision
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("tpu", "", "mixed_bfloat16"),
        ("gpu", "7.5", "mixed_float16"),
        ("gpu", "8.0", "mixed_bfloat16"),
        ("gpu", "12.0", "mixed_bfloat16"),
        ("cpu", "", "float32"),
    ],
)
def test_auto_follows_the_hardware(platform, capability, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert resolve_precision("auto", device) == expected


def test_float16_warns_for_a_family_that_overflows(tmp_path, capsys):
    Model.from_preset(tiny_model(tmp_path, "gemma2", num_hidden_layers=1), precision="mixed_float16")
    assert "known to overflow in float16" in capsys.readouterr().err


def test_auto_is_the_precision_that_a_run_began_with(tmp_path):
    """As when a run moves from an accelerator to a CPU."""
    base, rows = tiny_model(tmp_path / "base", "mistral", num_hidden_layers=1), uneven_rows(2)

    def trainer(folder, precision):
        return make_trainer(tmp_path / folder, base, rows, {"model.precision": precision, "train.steps": 1})

    trainer("begun", "mixed_bfloat16").train()
    asked = [("begun", "auto"), ("begun", "float32"), ("new", "auto")]
    assert [trainer(*one).model.network.precision for one in asked] == [
        "mixed_bfloat16",
        "float32",
        "float32",
    ]
