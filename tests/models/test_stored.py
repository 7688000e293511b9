"""What checkpoints hold of a model. tests/release does the same for the families of the first release."""

import pytest

from kithara_lite.formats.source import ModelSource
from kithara_lite.models.stored import in_target_order
from tests.support.tiny_models import tiny_model

FINGERPRINTS = {
    "granite": "e956d6af9501285c",
    "smollm3": "9928ae55816bae9a",
    "phi3": "fd0eea075f6728b8",
    "olmo3": "c27ed4ad0362a8c4",
}


@pytest.mark.parametrize("family", FINGERPRINTS)
def test_a_fingerprint_never_changes_but_follows_the_constants(family, tmp_path):
    assert ModelSource(tiny_model(tmp_path / "same", family)).fingerprint() == FINGERPRINTS[family]
    for change in ({"rope_theta": 701.0}, {"rms_norm_eps": 2e-3}):
        assert (
            ModelSource(tiny_model(tmp_path / "other", family, **change)).fingerprint()
            != FINGERPRINTS[family]
        )


def test_targets_have_one_order_however_they_are_given():
    given = ["qkv_proj", "down_proj", "gate_up_proj", "q_proj", "down_proj"]
    assert in_target_order(given) == ("q_proj", "down_proj", "gate_up_proj", "qkv_proj")
