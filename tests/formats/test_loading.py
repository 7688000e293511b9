import json
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite.errors import UserError
from kithara_lite.formats import loading, tensors
from kithara_lite.formats.random_model import write_random_model
from kithara_lite.formats.source import ModelSource
from kithara_lite.ops.quantization import quantize
from tests.support.exports import targets
from tests.support.tiny_models import TINY_CONFIGS, tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def load(folder, dtype=jnp.float32, **axes):
    source = ModelSource(folder)
    wanted = targets(source.spec.weights(), dtype, **axes)
    return loading.load_weights(source, wanted), wanted


def rewrite(folder, change):
    stored = load_file(folder / "model.safetensors")
    change(stored)
    save_file(stored, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("axes", "stored_as", "dtype", "by_layer"),
    [
        ({}, "bfloat16", jnp.float32, True),
        ({"fsdp": 8}, "float32", jnp.bfloat16, False),
        ({}, "float16", jnp.float16, False),
    ],
)
def test_each_device_gets_its_slice_of_a_sharded_checkpoint(
    tmp_path, monkeypatch, axes, stored_as, dtype, by_layer
):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)
    monkeypatch.setattr(tensors, "_WINDOW_BYTES", 3000)
    monkeypatch.setattr(loading, "WHOLE_STACK_BYTES", 20_000 if by_layer else 10**9)
    write_random_model(tmp_path, TINY_CONFIGS["llama"], dtype=stored_as, jitter=0.2)
    files = list(tmp_path.glob("model-*-of-*.safetensors"))
    stored = {name: array for file in files for name, array in load_file(file).items()}
    weights, wanted = load(tmp_path, dtype, **axes)
    assert len(files) > 2
    for name, weight in weights.items():
        names = ModelSource(tmp_path).spec.weights()[name].tensors
        expected = np.stack([stored[one] for one in names]).reshape(weight.shape)
        np.testing.assert_array_equal(weight, expected.astype(dtype), strict=True)
        assert weight.sharding == wanted[name].sharding


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 10**9), ("nf4", 0)])
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, monkeypatch, scheme, limit):
    name = "layers.mlp.up_proj.weight"
    weights, wanted = load(tiny_model(tmp_path, intermediate_size=128))
    expected = jax.jit(partial(quantize, scheme=scheme))(np.asarray(weights[name]))
    target = jax.tree.map(lambda one: wanted[name].update(shape=one.shape, dtype=one.dtype), expected)
    monkeypatch.setattr(loading, "WHOLE_STACK_BYTES", limit)
    loaded = loading.load_weights(ModelSource(tmp_path), {name: target})[name]
    jax.tree.map(np.testing.assert_array_equal, loaded, expected)
    assert loaded.values.sharding == loaded.scales.sharding == wanted[name].sharding


def test_the_host_never_holds_a_whole_large_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "WHOLE_STACK_BYTES", 0)
    source = ModelSource(tiny_model(tmp_path, "mistral", intermediate_size=8192, num_hidden_layers=4))
    name, one_tensor = "layers.mlp.up_proj.weight", 8192 * 48 * 4
    wanted = {name: targets(source.spec.weights())[name]}
    loading.load_weights(source, wanted)  # compiles
    tracemalloc.start()
    loading.load_weights(source, wanted)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert one_tensor / 8 < peak < 1.5 * one_tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop(UP), f"lacks the tensor {UP}"),
        (lambda stored: stored.update(score=stored[UP]), "tensor score, which would go unused"),
        (lambda stored: stored.update({UP: stored[UP].T.copy()}), rf"{UP}.*\[48, 80\], not \[80, 48\]"),
        (lambda stored: stored.update({UP: stored[UP].astype(np.int8)}), f"{UP}.*type I8"),
        (lambda stored: stored.update({"lm_head.weight": stored[EMBEDDING] + 1}), "tie_word_embeddings"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_named(tmp_path, change, message):
    rewrite(tiny_model(tmp_path, "gemma2"), change)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.update({"lm_head.weight": stored[EMBEDDING]}),
        lambda stored: stored.update({"lm_head.weight": stored.pop(EMBEDDING)}),
        lambda stored: stored.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}),
    ],
)
def test_a_tied_table_is_one_array_however_it_was_saved(tmp_path, change):
    before = ModelSource(tiny_model(tmp_path, "gemma2")).fingerprint()
    rewrite(tmp_path, change)
    assert "lm_head.weight" not in load(tmp_path)[0]
    assert ModelSource(tmp_path).fingerprint() == before


def test_a_file_cut_anywhere_is_named(tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    whole = file.read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"model\.safetensors is truncated"):
            load(tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="git lfs pull"):
        load(tmp_path)


@pytest.mark.parametrize("shard", ["model-00002-of-00002.safetensors", "../elsewhere.safetensors"])
def test_a_shard_that_is_not_in_the_folder_is_named(tmp_path, shard):
    folder = tiny_model(tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "elsewhere.safetensors")
    (folder / tensors.INDEX).write_text(json.dumps({"weight_map": {UP: shard}}))
    with pytest.raises(UserError, match=f"has no {shard}"):
        load(folder)


def test_a_pickle_is_never_read(tmp_path):
    (tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    (tmp_path / tensors.INDEX).unlink()
    with pytest.raises(UserError, match=r"pickle \(pytorch_model\.bin\)"):
        load(tmp_path)


def test_a_transposed_view_is_written_by_its_values_and_not_its_memory(tmp_path):
    view = np.arange(6, dtype=np.float32).reshape(2, 3).T
    tensors.write_file(tmp_path / "file", {"x": (3, 2)}, "float32", iter([view]))
    assert load_file(tmp_path / "file")["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
