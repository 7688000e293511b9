import jax
import numpy as np
import pytest

from kithara_lite.api.from_config import evaluate_run
from tests.support.compiler import hasty_compiler  # noqa: F401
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
        assert evaluate_run(trainer._run.outputs.config, False)["loss"] == pytest.approx(
            result.eval_loss, abs=1e-5
        )
