import jax
import numpy as np
import optax
import pytest

from kithara_lite import Dataloader, PreferenceDataset, Trainer, UserError
from kithara_lite.api.evaluation import evaluate_run
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, on_devices, preference_rows

PAIRS = preference_rows()


def answer_log_probs(model):
    """[pairs, 2], from whole logits, one sequence a row."""
    tokenizer, sequences, starts = model.tokenizer, [], []
    for pair in PAIRS:
        prompt = tokenizer.encode(pair["prompt"])
        for answer in (pair["chosen"], pair["rejected"]):
            sequences.append(
                [*prompt, *tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            )
            starts.append(len(prompt))
    log_probs = np.asarray(
        jax.nn.log_softmax(model.logits([ids + [0] * (32 - len(ids)) for ids in sequences]))
    )
    sums = [
        sum(log_probs[row, position - 1, ids[position]] for position in range(start, len(ids)))
        for row, (ids, start) in enumerate(zip(sequences, starts, strict=True))
    ]
    return np.reshape(sums, (-1, 2))


@pytest.mark.parametrize(
    "overrides",
    [{"lora": {"rank": 4}, "data.packing": True}, {"optimizer.learning_rate": 2e-4}],
    ids=["lora, packed", "full, with a stored reference"],
)
def test_dpo_is_the_mean_over_pairs_against_the_first_model(overrides, tmp_path):
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    settings = {"objective": "dpo", "beta": 0.3, "steps": 3, "per_device_batch_size": 1}
    overrides = {
        "train": settings,
        "data.eval": str(tmp_path / "rows.jsonl"),
        "train.eval_every": 2,
    } | overrides
    trainer = make_trainer(tmp_path, model, PAIRS, overrides, devices=2)
    reference = answer_log_probs(trainer.model)
    result = trainer.train()
    margins = 0.3 * (answer_log_probs(trainer.model) - reference) @ [1, -1]

    assert curve(result)[0] == pytest.approx(np.log(2), abs=1e-4)
    assert curve(result)[2] == pytest.approx(curve(result, "eval_loss")[1], abs=1e-4)
    assert result.history[-1] == pytest.approx(
        {
            "step": 3,
            "eval_loss": np.log1p(np.exp(-margins)).mean(),
            "eval_reward_margin": margins.mean(),
            "eval_reward_accuracy": (margins > 0).mean(),
        },
        abs=1e-4,
    )
    assert result.eval_loss < 0.6
    with on_devices(2):
        assert evaluate_run(trainer.run.outputs.config)["loss"] == pytest.approx(result.eval_loss, abs=1e-5)


@pytest.mark.slow
def test_from_an_adapter_the_reference_is_that_adapter_unless_the_base_is_asked_for(tmp_path):
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    answers = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    tuned = make_trainer(tmp_path / "sft", model, answers, {"lora": {"rank": 4}})
    base = answer_log_probs(tuned.model)
    adapter = tuned.train().export_dir
    start = answer_log_probs(tuned.model)

    def dpo(name, **train):
        overrides = {"model.adapter": adapter, "train": {"objective": "dpo", "steps": 2} | train}
        overrides["data.eval"] = str(tmp_path / name / "rows.jsonl")
        return make_trainer(tmp_path / name, model, PAIRS, overrides)

    def loss(log_ratios):
        return np.log1p(np.exp(-0.1 * log_ratios @ [1, -1])).mean()

    assert curve(dpo("start").train())[0] == pytest.approx(np.log(2), abs=1e-4)
    resumed = dpo("start", steps=4)
    result = resumed.train()
    assert result.eval_loss == pytest.approx(loss(answer_log_probs(resumed.model) - start), abs=1e-4)
    with on_devices(1):
        assert evaluate_run(resumed.run.outputs.config)["loss"] == pytest.approx(result.eval_loss, abs=1e-5)
    with pytest.raises(UserError, match=r"train\.reference: was start"):
        dpo("start", steps=5, reference="base").train()
    assert loss(start - base) < 0.6
    assert curve(dpo("base", reference="base").train())[0] == pytest.approx(loss(start - base), abs=1e-4)

    pairs = Dataloader(PreferenceDataset(PAIRS, tuned.model.tokenizer, max_seq_len=32), 6)
    assert Trainer(tuned.model, optax.sgd(0.1), pairs).train().loss == pytest.approx(np.log(2), abs=1e-4)
