"""The router's loss and the layouts of experts on disk, against live transformers."""

import jax
import numpy as np
import pytest

from kithara_lite import Model
from kithara_lite.formats.source import ModelSource
from kithara_lite.formats.tensors import SINGLE_FILE, read_header
from kithara_lite.training import balancing
from tests.support.compiler import hasty_compiler  # noqa: F401
from tests.support.exports import full_export
from tests.support.packed import packed_batch
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_the_router_loss_is_that_of_transformers_on_each_row(tmp_path):
    folder, lengths = tiny_model(tmp_path, "mixtral", num_hidden_layers=2), [24, 7]
    batch = packed_batch(np.random.default_rng(0).integers(1, 288, (3, 24)), [[24], [7], []])
    with on_devices(1):
        model = Model.from_preset(folder, precision="float32")

    def metrics(weights):
        sums = balancing.router_sums(model._network.predict(weights, batch))
        return (found := balancing.router_metrics(sums, sum(lengths)))["router_loss"], found

    gradients, ours = jax.jit(jax.grad(metrics, has_aux=True))(model.trained)
    theirs, loss, picks = transformers.AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for tokens, length in zip(batch["tokens"], lengths, strict=False):
        output = theirs(input_ids=torch.tensor(tokens[None, :length]), output_router_logits=True)
        loss += output.aux_loss * length / sum(lengths)
        picks += torch.nn.functional.one_hot(torch.stack(output.router_logits).topk(3).indices, 6).sum((1, 2))
    loss.backward()
    assert ours["router_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert ours["expert_load"] == pytest.approx(picks.amax(1).float().mean().item() / (31 * 3 / 6))
    expected = [layer.mlp.gate.weight.grad for layer in theirs.model.layers]
    np.testing.assert_allclose(gradients["layers.mlp.gate.weight"], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "block_sparse_moe.experts.5.w3.weight"),
        ("qwen3_moe", "mlp.experts.11.up_proj.weight"),
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
    ],
)
def test_a_published_layout_loads_on_a_mesh_and_is_exported_as_it_was(family, name, tmp_path):
    fused, published = tiny_model(tmp_path / "fused", family), tiny_model(tmp_path / "published", family)
    transformers.AutoModelForCausalLM.from_pretrained(fused).save_pretrained(published)
    export = full_export(ModelSource(published))
    for weight, values in full_export(ModelSource(fused)).trained.items():
        np.testing.assert_array_equal(export.trained[weight], values)
    export.write_model(tmp_path / "out", "float32")
    before, after = (read_header(folder / SINGLE_FILE) for folder in (published, tmp_path / "out"))
    assert before.keys() == after.keys() and f"model.layers.2.{name}" in after
    for key, tensor in before.items():
        np.testing.assert_array_equal(after[key].read(), tensor.read())
