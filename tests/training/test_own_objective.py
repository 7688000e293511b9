"""An objective that a user wrote, through the public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kithara_lite import (
    Checkpointer,
    Dataloader,
    Model,
    Objective,
    PreferenceDataset,
    SFTDataset,
    Trainer,
    UserError,
)
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, on_devices, preference_rows, uneven_rows

ROWS = uneven_rows(6)


class Imitation(Objective):
    """Two terms with a divisor each, and a second model."""

    def __init__(self, teacher, weight):
        self.frozen_models, self.weight = {"teacher": teacher}, weight

    def sums(self, model, batch):
        ours = model(batch).log_probs()
        gaps = ours - model.frozen_model("teacher", batch).log_probs()
        return {"gap": (gaps**2).sum(), "surprise": -ours.sum()}

    def counts(self, batch):
        return {"loss": batch["weights"].sum(), "surprise": batch["segments"].max(-1).sum()}

    def loss(self, means):
        return means["gap"] + self.weight * means["surprise"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tmp_path_factory.mktemp("models")
    return tiny_model(base / "a", num_hidden_layers=1), tiny_model(base / "b", "gemma2", num_hidden_layers=2)


def trainer(folders, devices=1, at_once=6, weight=0.1, **arguments):
    with on_devices(devices):
        model, teacher = (Model.from_preset(folder, precision="float32") for folder in folders)
    data = SFTDataset(ROWS, model.tokenizer, max_seq_len=48)
    loaders = Dataloader(data, at_once, batch_size=6), Dataloader(data, at_once, batch_size=5)
    objective = Imitation(teacher, weight)
    return Trainer(model, optax.sgd(0.01), *loaders, objective=objective, **{"steps": 3} | arguments), teacher


def answer_log_probs(model):
    found = []
    for row in ROWS:
        prompt = model.tokenizer.encode(row["prompt"])
        ids = [*prompt, *model.tokenizer.encode(row["completion"], add_special_tokens=False), 1]
        log_probs = jax.nn.log_softmax(model.logits([ids + [0] * (48 - len(ids))])[0])
        found += [log_probs[place - 1, ids[place]] for place in range(len(prompt), len(ids))]
    return np.array(found)


def test_each_sum_has_its_own_divisor_however_the_rows_are_spread(folders):
    whole, teacher = trainer(folders)
    ours, theirs = answer_log_probs(whole.model), answer_log_probs(teacher)
    gap, surprise = np.mean((ours - theirs) ** 2), -ours.sum() / len(ROWS)
    result, spread = whole.train(), trainer(folders, devices=2, at_once=1)[0].train()

    for prefix in ("", "eval_"):
        first = [curve(result, prefix + name)[0] for name in ("gap", "surprise", "loss")]
        assert first == pytest.approx([gap, surprise, gap + 0.1 * surprise], rel=1e-5)
        np.testing.assert_allclose(curve(spread, f"{prefix}loss"), curve(result, f"{prefix}loss"), rtol=1e-5)
    assert result.eval_loss < 0.9 * curve(result)[0]
    np.testing.assert_array_equal(answer_log_probs(teacher), theirs)


def test_a_run_resumes_only_with_the_same_settings(folders, tmp_path):
    trainer(folders, checkpointer=Checkpointer(tmp_path), steps=1)[0].train()
    with pytest.raises(UserError, match=r"train.weight: was 0.1, is now 0.2"):
        trainer(folders, weight=0.2, checkpointer=Checkpointer(tmp_path))[0].train()
    with pytest.raises(UserError, match="the frozen model teacher: was"):
        trainer((folders[0], folders[0]), checkpointer=Checkpointer(tmp_path))[0].train()


def returning(function):
    return type("Mine", (Objective,), {"sums": lambda self, model, batch: function(model(batch))})()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": Objective}, "Pass a name, or an instance"),
        ({"objective": "dpo"}, "trains on a PreferenceDataset"),
        ({"objective": "dop"}, "Did you mean dpo"),
        ({"objective": returning(lambda out: {"loss": out.log_probs()})}, "dict of scalars"),
        ({"objective": returning(lambda out: {"cost": out.cross_entropy()})}, "has no loss"),
        ({"objective": returning(lambda out: {"loss": 0.0, "tokens": jnp.ones(())})}, "the run logs"),
        ({"objective": returning(dict), "beta": 0.5}, "beta needs the objective dpo"),
        ({"objective": returning(dict), "loss": abs}, "custom loss is for sft"),
    ],
)
def test_mistakes_are_named(arguments, message, folders):
    with on_devices(1):
        model = Model.from_preset(folders[0])
    with pytest.raises(UserError, match=message):
        Trainer(model, optax.sgd(0.1), Dataloader(SFTDataset(ROWS, model.tokenizer)), **arguments).train()


def test_pairs_need_an_objective_that_takes_them(folders):
    model = Model.from_preset(folders[0])
    pairs = Dataloader(PreferenceDataset(preference_rows(), model.tokenizer))
    with pytest.raises(UserError, match="trains on an SFTDataset"):
        Trainer(model, optax.sgd(0.1), pairs, objective=returning(dict))
