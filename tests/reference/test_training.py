"""Loss curves, against torch's AdamW, PEFT and TRL."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows, uneven_rows

STEPS = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=2)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def start_from_one_adapter(folder, adapter):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        load(folder), peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    )
    model.save_pretrained(adapter)
    return model


def torch_curves(model, tokenizer, rows, schedule):
    tokens, labels = torch.zeros((len(rows), 48), dtype=torch.long), torch.full((len(rows), 48), -100)
    for number, row in enumerate(rows):
        prompt = tokenizer.encode(row["prompt"])
        ids = [
            *prompt,
            *tokenizer.encode(row["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        tokens[number, : len(ids)] = torch.tensor(ids)
        labels[number, len(prompt) : len(ids)] = torch.tensor(ids[len(prompt) :])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim == 2], "weight_decay": 0.1},
        {"params": [weight for weight in trained if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.8, 0.95), eps=1e-6)
    scheduler = transformers.get_scheduler(schedule, optimizer, 2, STEPS)
    curves = []
    for _ in range(STEPS):
        loss = model(tokens, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.5)
        curves.append((loss.item(), norm.item(), scheduler.get_last_lr()[0]))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return np.array(curves).T


@pytest.mark.parametrize(("lora", "schedule"), [(False, "cosine"), (True, "linear")])
def test_an_accumulated_sharded_packed_run_follows_torch(lora, schedule, folder, tmp_path):
    rows = uneven_rows()
    model = start_from_one_adapter(folder, tmp_path / "adapter") if lora else load(folder)
    overrides = {
        "model.adapter": str(tmp_path / "adapter") if lora else None,
        "data.packing": True,
        "train": {"steps": STEPS, "per_device_batch_size": 1},
        "optimizer": {"schedule": schedule, "b1": 0.8, "b2": 0.95, "eps": 1e-6, "clip_norm": 0.5},
    }
    trainer = make_trainer(tmp_path, folder, rows, overrides, devices=4)
    result = trainer.train()
    losses, norms, rates = torch_curves(model, trainer.model.tokenizer, rows, schedule)
    assert losses[-1] < losses[0] - 0.5
    assert norms.min() > 0.5  # so clipping took part
    np.testing.assert_allclose(curve(result), losses, atol=1e-3)
    np.testing.assert_allclose(curve(result, "grad_norm"), norms, atol=1e-3)
    np.testing.assert_allclose(curve(result, "learning_rate"), rates, rtol=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_follows_trl(lora, folder, tmp_path):
    pairs, rate = preference_rows(), 1e-3 if lora else 1e-4
    overrides = {
        "lora": {"rank": 4, "alpha": 12} if lora else None,
        "data.packing": True,
        "train": {"objective": "dpo", "beta": 0.2, "per_device_batch_size": 1},
        "optimizer": {"learning_rate": rate, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0},
    }
    trainer = make_trainer(tmp_path, folder, pairs, overrides, devices=2)
    adapter = None
    if lora:  # TRL draws its own first factors, so ours are copied over them
        trainer.model.save_in_hf_format(tmp_path / "first", only_save_adapters=True)
        adapter = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    arguments = trl.DPOConfig(
        output_dir=str(tmp_path / "trl"),
        beta=0.2,
        max_steps=6,
        per_device_train_batch_size=len(pairs),
        learning_rate=rate,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    reference = trl.DPOTrainer(
        load(folder),
        None if lora else load(folder),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=adapter,
    )
    if lora:
        peft.set_peft_model_state_dict(reference.model, peft.load_peft_weights(tmp_path / "first"))
    reference.train()
    logged = [record for record in reference.state.log_history if "loss" in record]
    result = trainer.train()
    assert logged[-1]["loss"] < 0.5
    np.testing.assert_allclose(curve(result), [record["loss"] for record in logged], atol=1e-3)
    np.testing.assert_allclose(
        curve(result, "reward_margin"), [r["rewards/margins"] for r in logged], atol=1e-3
    )
    np.testing.assert_allclose(
        curve(result, "reward_accuracy")[1:], [r["rewards/accuracies"] for r in logged[1:]], atol=1e-6
    )
