"""Checks of generation, and of training on its answers, on all the devices."""

import numpy as np
import optax
from jax.nn import log_softmax

from kithara_lite import Dataloader, PromptDataset, Trainer
from kithara_lite.self_test.training import PROBE, TOLERANCE, quiet, tiny_model
from kithara_lite.self_test.trial import Comparison, Trial

_WIDTH = 320  # more than a page of the cache on any chip


def generation(trial: Trial) -> Comparison:
    """Prompts of uneven length that begin alike, against whole passes over their texts."""
    random = np.random.default_rng(0)
    start = random.integers(5, 250, 240).tolist()
    prompts = [start + random.integers(5, 250, 1 + n % 20).tolist() for n in range(64)]
    with quiet():
        model = tiny_model({})
        with trial.timing("run"):
            options: dict = {"strip_prompt": True, "return_decoded": False, "return_log_probs": True}
            answers = model.generate(prompts, max_new_tokens=24, temperature=1.0, seed=0, **options)
    texts = [prompt + ids for prompt, (ids, _) in zip(prompts, answers, strict=True)]
    every = log_softmax(model.logits([text + [0] * (_WIDTH - len(text)) for text in texts]))
    expected = [
        one[len(prompt) - 1 + np.arange(len(ids)), ids]
        for one, prompt, (ids, _) in zip(np.asarray(every), prompts, answers, strict=True)
    ]
    found = np.concatenate([log_probs for _, log_probs in answers])
    # A random model finds all tokens about as likely, and that common part would hide an error.
    usual = np.concatenate(expected).mean()
    return Comparison(
        ["the log-probabilities"], [found - usual], [np.concatenate(expected) - usual], TOLERANCE
    )


def shared_prompts(trial: Trial) -> Comparison:
    """An update of GRPO that computes each prompt once, against one with a row for each answer."""

    def first_token(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [ids[0] for ids in completion_ids]

    def change_in_logits(packed: bool) -> np.ndarray:
        model, rows = tiny_model({}), [{"prompt": f"{n} is a number. " * 3} for n in range(8)]
        prompts, before = PromptDataset(rows, model.tokenizer, max_seq_len=256), model.logits(PROBE)
        loader = Dataloader(prompts.to_packed_dataset() if packed else prompts)
        grpo = {"rewards": [first_token], "generations": 4, "max_new_tokens": 4}
        Trainer(model, optax.sgd(0.1), loader, steps=1, grpo=grpo).train()
        return model.logits(PROBE) - before

    with quiet():
        with trial.timing("run"):
            found = change_in_logits(packed=True)
        return Comparison(["the change in the logits"], [found], [change_in_logits(packed=False)], TOLERANCE)
