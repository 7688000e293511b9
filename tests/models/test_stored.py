"""What checkpoints hold of a model. tests/release does the same for the families of the first release."""

import pytest

from kithara_lite.checkpointing.run_folder import check_same_run
from kithara_lite.errors import UserError
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.spec import in_target_order
from tests.support.tiny_models import tiny_model

# Checkpoints hold these, or the part before the plus sign.
FINGERPRINTS = {
    "qwen3_5_text": "fa86843a79ff38ae+a8de7691",
    "qwen3_5_moe_text": "a4afffb97644ba57+92ce0a66",
    "gemma4_text": "9018485e3f50c0b3+6b5746d3",
    "gemma4_unified_text": "6ea7ca053669d507+d8063792",
    "granite": "e956d6af9501285c+221bf0a5",
    "smollm3": "9928ae55816bae9a+5e5ff790",
    "phi3": "fd0eea075f6728b8+6d32e5eb",
    "mixtral": "6be730ae7c52fb07+a70a22f7",
    "qwen3_moe": "3816791a89da47bd+041a21cd",
    "granitemoe": "7b558780e9bc6f4b+3af26078",
    "gpt_oss": "200ab1f3033adadd+f8d101a7",
    "ministral3": "9338f9099deeae93+0e17374d",
    "olmo3": "c27ed4ad0362a8c4+2ca868a9",
}


@pytest.mark.parametrize("family", FINGERPRINTS)
def test_a_fingerprint_never_changes(family, tmp_path):
    assert ModelSource(tiny_model(tmp_path, family)).fingerprint() == FINGERPRINTS[family]


@pytest.mark.parametrize("family", ["granite", "smollm3", "phi3", "olmo3"])
def test_a_fingerprint_follows_the_constants(family, tmp_path):
    for change in ({"rope_theta": 701.0}, {"rms_norm_eps": 2e-3}):
        assert (
            ModelSource(tiny_model(tmp_path / "other", family, **change)).fingerprint()
            != FINGERPRINTS[family]
        )


@pytest.mark.parametrize("identity", [lambda one: {"model": one}, lambda one: {"teacher": {"model": one}}])
def test_constants_that_trade_places_make_another_model(identity, tmp_path):
    first, second = (
        ModelSource(
            tiny_model(tmp_path, "granite", embedding_multiplier=one, logits_scaling=1 / other)
        ).fingerprint()
        for one, other in ((8.0, 0.5), (0.5, 8.0))
    )
    with pytest.raises(UserError, match="another run"):
        check_same_run(identity(first), identity(second))
    check_same_run(identity(first), identity(first))
    check_same_run(identity(first.partition("+")[0]), identity(first))
    with pytest.raises(UserError, match="another run"):
        check_same_run(identity(FINGERPRINTS["granite"].partition("+")[0]), identity(first))


def test_targets_have_one_order_however_they_are_given():
    given = ["qkv_proj", "down_proj", "gate_up_proj", "q_proj", "down_proj"]
    assert in_target_order(given) == ("q_proj", "down_proj", "gate_up_proj", "qkv_proj")
