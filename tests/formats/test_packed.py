"""MXFP4 and FP8 checkpoints. tests/reference holds their numbers against transformers'."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite.errors import UserError
from kithara_lite.formats.loading import load_weights
from kithara_lite.formats.source import ModelSource
from tests.support.exports import full_export, targets
from tests.support.packed_checkpoints import as_fp8, as_mxfp4
from tests.support.tiny_models import tiny_model

DOWN = "model.layers.1.mlp.experts.down_proj"
LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture
def folder(tmp_path):
    return as_mxfp4(tiny_model(tmp_path / "base", "gpt_oss"))


@pytest.mark.parametrize("mesh", [{"fsdp": 4, "expert": 2}, {"fsdp": 8}])
def test_each_shard_of_mxfp4_experts_holds_their_exact_numbers_in_bfloat16(folder, mesh):
    stored, source = load_file(folder / "model.safetensors"), ModelSource(folder)
    codes = np.stack([stored[f"{DOWN}_blocks"] % 16, stored[f"{DOWN}_blocks"] // 16], -1).reshape(
        6, 64, 3, 32
    )
    expected = (
        LEVELS[codes % 8] * (-1.0) ** (codes // 8) * 2.0 ** (stored[f"{DOWN}_scales"][..., None] - 127.0)
    )
    name = "layers.mlp.experts.down_proj"
    loaded = load_weights(source, targets({name: source.spec.weights()[name]}, jnp.bfloat16, **mesh))
    np.testing.assert_array_equal(
        np.asarray(loaded[name], float)[1], expected.reshape(6, 64, 96).swapaxes(1, 2)
    )


def test_an_export_of_an_mxfp4_model_is_the_same_model_unquantized(folder, tmp_path):
    full_export(ModelSource(folder)).write_model(tmp_path / "out", "float32")
    exported = ModelSource(tmp_path / "out")
    assert "quantization_config" not in exported.config
    assert exported.fingerprint() == ModelSource(folder).fingerprint()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {f"{DOWN}_scales": np.ones((6, 64, 2), np.uint8)},
            r"down_proj_scales \(U8 \[6, 64, 2\]\).*aren't MXFP4",
        ),
        ({f"{DOWN}_scales": np.ones((6, 64, 3), np.float32)}, "aren't MXFP4"),
        ({f"{DOWN}_scales": None}, f"lacks the tensor {DOWN}"),
    ],
)
def test_codes_and_scales_that_do_not_belong_together_are_named(folder, change, message):
    stored = load_file(folder / "model.safetensors") | change
    save_file({name: one for name, one in stored.items() if one is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        ModelSource(folder).fingerprint()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_block_size": [8, 8]}, "weight_block_size"),
        ({"weight_block_size": "wide"}, "weight_block_size"),
        ({"quant_method": "awq"}, "the method 'awq'"),
    ],
)
def test_fp8_that_its_config_does_not_describe_is_refused(tmp_path, change, message):
    config = json.loads((as_fp8(tiny_model(tmp_path), [32, 32]) / "config.json").read_text())
    ModelSource(tmp_path).fingerprint()
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        ModelSource(tmp_path).fingerprint()
