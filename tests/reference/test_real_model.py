"""SmolLM2-135M from the hub, against transformers and PEFT."""

import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

from kithara_lite import Model, Trainer
from kithara_lite.locations import recipes_folder
from tests.support.data import write_jsonl
from tests.support.training import curve, on_devices

BASE = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(autouse=True)
def compiled_as_for_a_user():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def test_logits_and_greedy_text_match_transformers():
    with on_devices(1):
        model = Model.from_preset(BASE, precision="float32")
    reference = load(BASE)
    tokens = model.tokenizer(
        (recipes_folder() / "data/notes.txt").read_text(), return_tensors="pt"
    ).input_ids[:, :300]
    with torch.no_grad():
        np.testing.assert_allclose(model.logits(tokens), reference(tokens).logits, rtol=0, atol=1e-3)
    expected = reference.generate(tokens[:, :12], max_new_tokens=8, do_sample=False)
    assert model.generate(tokens[:, :12], max_length=20) == model.tokenizer.batch_decode(expected)


def test_the_quick_start_learns_and_peft_gives_its_loss(tmp_path):
    lines = (recipes_folder() / "data/quickstart_eval.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[:8]]
    overrides = {
        "model.precision": "float32",
        "data.eval": write_jsonl(tmp_path / "held_out.jsonl", rows),
        "train.steps": 8,
        "report.samples": 0,
        "output_dir": tmp_path / "run",
    }
    with on_devices(1):
        result = Trainer.from_config("quickstart.yaml", overrides).train()
    assert result.eval_loss < 0.7 * curve(result, "eval_loss")[0]

    model = peft.AutoPeftModelForCausalLM.from_pretrained(result.export_dir, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.export_dir)
    losses = []
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
    assert result.eval_loss == pytest.approx(np.mean(losses), abs=1e-4)
