from types import SimpleNamespace

import pytest

from kithara_lite import Model
from kithara_lite.models.precision import resolve_precision
from tests.support.tiny_models import tiny_model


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
