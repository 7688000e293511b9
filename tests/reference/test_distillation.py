"""Each divergence and its gradients, against torch's on whole logits."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.distributions import Categorical, kl_divergence

from kithara_lite.ops import loss as loss_module
from tests.support.small_runs import weights_of
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, uneven_rows

ROWS = uneven_rows(6)


def jsd(student, teacher):
    mixture = Categorical((student.probs + teacher.probs) / 2)
    return (kl_divergence(student, mixture) + kl_divergence(teacher, mixture)) / 2


# The divergence; the student's family and the teacher's; the teacher's vocabulary, beside 288; the mesh.
CASES = {
    "forward_kl": (lambda s, t: kl_divergence(t, s), "llama", "gemma2", 320, {"fsdp": 2, "tensor": 2}),
    "reverse_kl": (kl_divergence, "gemma2", "qwen3", 270, {"fsdp": 2, "tensor": 1}),
    "jsd": (jsd, "llama", "granite", 288, {"fsdp": 1, "tensor": 2}),
}


def with_one_stop(logits, stops, never=()):
    """The distribution in which stopping is one event, whichever token does it."""
    log_probs = logits.log_softmax(-1)
    others = [one for one in range(logits.shape[1]) if one not in stops and one not in never]
    rest = [log_probs[:, one] if one not in stops else torch.full([len(logits)], -30.0) for one in never]
    stop = log_probs[:, stops].logsumexp(-1)
    return Categorical(logits=torch.column_stack([log_probs[:, others], *rest, stop]))


@pytest.mark.parametrize("foreign", [[], [4, 200]], ids=["the same stops", "other stops"])
@pytest.mark.parametrize("name", CASES)
def test_each_divergence_and_its_gradients_are_torchs(name, foreign, tmp_path, monkeypatch):
    formula, family, other, vocab, mesh = CASES[name]
    monkeypatch.setattr(loss_module, "CPU_CHUNK_POSITIONS", 16)
    folders = (
        tiny_model(tmp_path / "student", family, num_hidden_layers=1),
        tiny_model(tmp_path / "teacher", other, 1, num_hidden_layers=2, vocab_size=vocab, hidden_size=64),
    )
    own = [1, 250] if foreign else [1]
    for folder, stops in zip(folders, (own, foreign or own), strict=True):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    overrides = {
        "data.packing": True,
        "train": {"objective": "distill", "steps": 1, "per_device_batch_size": 1},
        "distill": {"teacher": folders[1], "divergence": name, "temperature": 1.5},
        "optimizer": {"name": "sgd", "b1": 0, "clip_norm": None, "learning_rate": 1},
        "optimizer.warmup_steps": 0,
        "optimizer.weight_decay": 0,
        "mesh": mesh,
    }
    result = make_trainer(tmp_path, folders[0], ROWS, overrides, mesh["fsdp"] * mesh["tensor"]).train()

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(one, **options) for one in folders)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folders[0]), []
    for row in ROWS:
        prompt = tokenizer.encode(row["prompt"])
        ids = torch.tensor([prompt + tokenizer.encode(row["completion"], add_special_tokens=False)])
        logits = (model(ids).logits[0, len(prompt) - 1 :, : min(288, vocab)] for model in (student, teacher))
        stops = (own, own + foreign)
        losses.append(formula(*(with_one_stop(one / 1.5, stops[n], foreign) for n, one in enumerate(logits))))
    loss = torch.cat(losses).mean()
    loss.backward()

    assert curve(result)[0] == pytest.approx(loss.item(), rel=1e-5)
    trained = weights_of(result.output_dir)
    for key, weight in student.named_parameters():
        found, expected = weight.detach().numpy() - trained[key], weight.grad.numpy()
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected) + 1e-6, key
