"""The router's loss and the layouts of experts on disk, against live transformers."""

import numpy as np
import pytest

from kithara_lite.formats.source import ModelSource
from kithara_lite.formats.tensors import SINGLE_FILE, read_header
from tests.support.exports import full_export
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_an_update_has_the_router_loss_of_transformers_on_each_row(tmp_path):
    folder, rows = tiny_model(tmp_path / "base", "mixtral", num_hidden_layers=2), uneven_rows(3)
    overrides = {"train.steps": 1, "train.router_loss": 3.0, "train.per_device_batch_size": 2}
    trainer = make_trainer(tmp_path, folder, rows, overrides)
    ours, tokenizer = trainer.train().history[0], trainer.model.tokenizer

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loss = balance = picks = trained = tokens = 0
    for row in rows:
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        ids = torch.tensor(tokenizer.encode(row["prompt"]) + answer)
        output = theirs(input_ids=ids[None], output_router_logits=True)
        logits = output.logits[0, -len(answer) - 1 : -1]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        balance, trained, tokens = (
            balance + output.aux_loss * len(ids),
            trained + len(answer),
            tokens + len(ids),
        )
        picks += torch.nn.functional.one_hot(torch.stack(output.router_logits).topk(3).indices, 6).sum((1, 2))
    (loss / trained + 3.0 * balance / tokens).backward()
    expected = {
        "loss": loss / trained,
        "router_loss": balance / tokens,
        "expert_load": picks.amax(1).float().mean() / (tokens * 3 / 6),
        "grad_norm": torch.nn.utils.get_total_norm([weight.grad for weight in theirs.parameters()]),
    }
    assert {key: ours[key] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}, rel=1e-5
    )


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
    loaded = transformers.AutoModelForCausalLM.from_pretrained(fused)
    anew = transformers.AutoModelForCausalLM.from_config(loaded.config)  # a loaded model keeps its layout
    anew.load_state_dict(loaded.state_dict())
    anew.save_pretrained(published)
    assert ModelSource(published).fingerprint() == ModelSource(fused).fingerprint()
    export = full_export(ModelSource(published))
    for weight, values in full_export(ModelSource(fused)).trained.items():
        np.testing.assert_array_equal(export.trained[weight], values)
    export.write_model(tmp_path / "out", "float32")
    before, after = (read_header(folder / SINGLE_FILE) for folder in (published, tmp_path / "out"))
    assert before.keys() == after.keys() and f"model.layers.2.{name}" in after
    for key, tensor in before.items():
        np.testing.assert_array_equal(after[key].read(), tensor.read())
