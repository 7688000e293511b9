"""The tiny Phi-3 takes its long frequencies past 24 tokens. Its other checks are in tests/reference."""

import jax
import numpy as np
import pytest

from kithara_lite import Example, Model
from kithara_lite.data.batches.collator import collate
from kithara_lite.models.families import portable_config
from tests.support.tiny_models import TINY_CONFIGS, tiny_model
from tests.support.training import on_devices

TOKENS = np.random.default_rng(0).integers(5, 260, 25).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), "phi3", num_hidden_layers=2)
    with on_devices(1):
        return Model.from_preset(folder, precision="float32", lora_rank=2)


@pytest.fixture(scope="module")
def packed_logits(model):
    logits = jax.jit(lambda weights, batch: model.network.predict(weights, batch).logits())

    def run(*examples):
        batch, lengths = collate([list(map(Example, examples))], 80), list(map(len, examples))
        return np.split(np.asarray(logits(model.frozen | model.trained, batch)[0]), np.cumsum(lengths))[:-1]

    return run


def test_each_example_s_own_length_decides(model, packed_logits):
    short, long = model.logits([TOKENS[:24]])[0], model.logits([TOKENS])[0]
    assert np.abs(short - long[:24]).max() > 0.1
    for lengths in ((24, 25, 6), (25, 24), (6, 25, 24, 25)):
        for logits in packed_logits(*(TOKENS[:length] for length in lengths)):
            np.testing.assert_allclose(logits, long if len(logits) == 25 else short[: len(logits)], atol=1e-4)


def test_generation_changes_over_where_whole_passes_do(model, packed_logits):
    prompts = [TOKENS[:length] for length in (3, 20, 24, 25)]
    options = {"max_new_tokens": 9, "return_decoded": False}
    wholes = model.generate(prompts, stop_token_ids=[], **options)
    for prompt, whole in zip(prompts, wholes, strict=True):
        steps = range(len(prompt), len(prompt) + 9)
        assert whole == prompt + [packed_logits(whole[:length])[0][-1].argmax() for length in steps]
    stop = wholes[1][24]  # the last token that the short frequencies choose
    assert model.generate(prompts, stop_token_ids=[stop], **options)[1] == wholes[1][:25]


def test_kithara_s_lora_goes_on_the_fused_projection(model):
    assert model.trained["layers.self_attn.qkv_proj.lora_B"].shape == (2, 128, 2)
    assert len(model.trained) == 2


def test_an_export_has_the_three_keys_that_transformers_4_takes_and_names_no_code():
    written = portable_config(TINY_CONFIGS["phi3"] | {"auto_map": {"AutoConfig": "code.Config"}})
    assert written["rope_scaling"].keys() == {"type", "short_factor", "long_factor"}
    assert "auto_map" not in written
