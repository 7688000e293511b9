"""The objectives that need no reference model, against TRL's trainers."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from trl.experimental import cpo, orpo

from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows

PAIRS = preference_rows()
# Our settings; TRL's trainer, config and settings; and what each side calls the figures that both log.
METHODS = {
    "simpo": (
        {"beta": 2.5, "margin": 0.8},
        (cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.8}),
        {},
    ),
    "orpo": ({"beta": 0.7}, (orpo.ORPOTrainer, orpo.ORPOConfig, {}), {"nll_loss": "nll_loss"}),
}
LOGGED = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}


@pytest.mark.parametrize("name", METHODS)
def test_a_packed_accumulated_sharded_run_follows_trl(name, tmp_path):
    settings, (trainer, config, options), also_logged = METHODS[name]
    folder = tiny_model(tmp_path / "model", "llama", num_hidden_layers=2)
    overrides = {
        "data.packing": True,
        "train": {"objective": name, "per_device_batch_size": 1} | settings,
        "optimizer": {"learning_rate": 2e-4, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0},
    }
    result = make_trainer(tmp_path, folder, PAIRS, overrides, devices=2).train()
    arguments = config(
        output_dir=str(tmp_path / "trl"),
        beta=settings["beta"],
        max_steps=6,
        per_device_train_batch_size=len(PAIRS),
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        **options,
    )
    reference = trainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    reference.train()
    logged = [record for record in reference.state.log_history if "loss" in record]
    assert logged[-1]["loss"] < logged[0]["loss"] - 0.3
    for ours, theirs in (LOGGED | also_logged).items():
        np.testing.assert_allclose(
            curve(result, ours), [one[theirs] for one in logged], atol=1e-3, err_msg=ours
        )
