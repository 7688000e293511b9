"""Answering and training in one run, on the families whose state or layers are least like Llama's."""

from itertools import pairwise

import pytest

from kithara_lite import Trainer
from tests.support.rewards import grpo_config, stopping_often
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, on_devices, uneven_rows

FAMILIES = ["gemma4_text", "qwen3_5_moe_text", "gpt_oss"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_grpo_trains_on_the_probabilities_that_it_sampled_with(family, tmp_path):
    model = stopping_often(tiny_model(tmp_path / "model", family))
    config = grpo_config(tmp_path, model, iterations=2, epsilon=1e-3) | {"lora": {"rank": 2}}
    with on_devices(1):
        clipped = curve(Trainer.from_config(config).train(), "clipped")
    # A round's first update has the weights that answered, so no ratio may be outside even so narrow a clip.
    assert list(clipped[::2]) == [0, 0] and clipped[1::2].min() > 0.1


@pytest.mark.parametrize(("student", "teacher"), list(pairwise([*FAMILIES, FAMILIES[0]])))
@pytest.mark.slow
def test_one_family_is_distilled_into_another(student, teacher, tmp_path):
    keys = {
        "train.objective": "distill",
        "distill.teacher": str(tiny_model(tmp_path / "teacher", teacher, 1)),
    }
    trainer = make_trainer(tmp_path, tiny_model(tmp_path / "student", student), uneven_rows(4), keys)
    with on_devices(1):
        losses = curve(trainer.train())
    assert losses[-1] < 0.8 * losses[0]
