"""From the model's answers to their rewards, their advantages, and their shares of GRPO's loss."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any

import jax
import numpy as np

from kithara_lite.config.methods import GrpoConfig
from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.parallel.hosts import failing_together, gather_from_hosts
from kithara_lite.reporting.records import Record
from kithara_lite.scoring.calling import score
from kithara_lite.scoring.scorers import load_scorers
from kithara_lite.training.feed import SourceFailure
from kithara_lite.training.rollouts import Rollout, Rollouts, Text
from kithara_lite.training.rows import Rows

_IDLE_ROUNDS = 10  # in a row, after which a warning is due again
_MOST_THREADS = 32


def advantages(rewards: list[float | None]) -> list[float]:
    """Of one prompt's answers. One that no function scored is left out of the comparison, and gets 0."""
    known = np.array([reward for reward in rewards if reward is not None])
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = known.mean(), known.std(ddof=1) + 1e-4
    return [0.0 if reward is None else float((reward - mean) / spread) for reward in rewards]


class RewardedRollouts(Rollouts):
    def __init__(self, rows: Rows, settings: GrpoConfig) -> None:
        super().__init__(rows)
        self._settings, self._idle_rounds = settings, 0
        with failing_together():
            self._scorers = load_scorers(settings.rewards, "grpo.rewards")
        for scorer in self._scorers:
            if scorer.needs_expected and all(one.expected is None for one in self._dataset.all_prompts):
                raise UserError(
                    f"grpo.rewards: {scorer.name} compares with the row's answer, and no row has one. Add a "
                    "column named answer, or set data.completion."
                )

    def _scored(self, groups: Iterator[list[Rollout]], step: int) -> tuple[list[list[Rollout]], Record]:
        """A finished group is scored in the background, on one of the hosts, while the next are written."""
        own = [one.function for one in self._scorers if not one.is_built_in]
        threads = _MOST_THREADS if own and all(map(inspect.iscoroutinefunction, own)) else 1
        pool, written = ThreadPoolExecutor(threads, "rewards"), []
        calls: dict[int, Callable[[], Any]] = {}
        try:
            for number, group in enumerate(groups):
                written.append(group)
                if number % jax.process_count() == jax.process_index():
                    call = partial(self._score, group, step)
                    calls[number] = pool.submit(call).result if self._settings.reward_timeout else call
            try:
                with failing_together():
                    mine = [(number, call()) for number, call in calls.items()]
            except UserError as error:
                raise SourceFailure(str(error)) from error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        results = [result for _, result in sorted(itertools.chain(*gather_from_hosts(mine)))]
        figures: dict[str, list[float | None]] = {"reward": []}
        for group, (notes, logged) in zip(written, results, strict=True):
            for one, note in zip(group, notes, strict=True):
                one.notes.update(note)
                figures["reward"].append(note["reward"])
                for name, value in note["rewards"].items():
                    figures.setdefault(f"reward_{name}", []).append(value)
            for name, values in logged.items():
                figures.setdefault(f"logged_{name}", []).extend(values)
        return written, {name: _mean(values) for name, values in figures.items()}

    def _score(self, group: list[Rollout], step: int) -> tuple[list[Record], dict[str, list[float]]]:
        """Each answer's notes, and what the functions logged."""
        settings, prompt = self._settings, group[0].prompt
        tokenizer = self._dataset.tokenizer
        answers = [
            prompt.answered(one.marked_text, one.token_ids, tokenizer, one.is_cut_off, one.text)
            for one in group
        ]
        timeout, last = settings.reward_timeout, self._rows.last_step
        scores = score(self._scorers, answers, noun="reward", timeout=timeout, step=step, last_step=last)
        weights, notes = settings.reward_weights or [1.0] * len(self._scorers), list[Record]()
        for number in range(len(group)):
            parts = {name: values[number] for name, values in scores.values.items()}
            terms = [a * b for a, b in zip(parts.values(), weights, strict=True) if a is not None]
            extras = {name: str(values[number]) for name, values in scores.extras.items()}
            notes.append({"reward": sum(terms) if terms else None, "rewards": parts})
            notes[-1] |= {"extras": extras} if extras else {}
        return notes, scores.logged

    def _judged(self, groups: Iterator[list[Rollout]], step: int) -> tuple[list[list[Rollout]], Record]:
        scored, measured = self._scored(groups, step)
        for group in scored:
            for one, advantage in zip(group, advantages([one.notes["reward"] for one in group]), strict=True):
                one.notes["advantage"] = advantage
        idle = fmean(not any(one.notes["advantage"] for one in group) for group in scored)
        self._idle_rounds = self._idle_rounds + 1 if idle == 1 else 0
        if self._idle_rounds == (1 if step == 0 else _IDLE_ROUNDS):
            rounds = "step 1" if step == 0 else f"the last {_IDLE_ROUNDS} rounds"
            mean = "none" if measured["reward"] is None else f"{measured['reward']:.3g}"
            warn(
                f"No signal in {rounds}: each prompt's answers all got the same reward (the mean is {mean}), "
                "so nothing can be learned. Read rollouts.jsonl. Add a reward that gives partial credit, use "
                "easier or harder prompts, or raise grpo.temperature or grpo.generations."
            )
        return scored, measured | {"no_signal": idle}

    def _texts(self, rollouts: list[Rollout]) -> list[Text]:
        """Without a KL term, an answer with no advantage has no gradient. It only counts in the divisor."""
        settings, tokens = self._settings, sum(len(one.token_ids) for one in rollouts)
        texts: list[Text] = []
        for one in rollouts:
            length = settings.max_new_tokens if settings.loss == "dr_grpo" else len(one.token_ids)
            share = 1 / (tokens if settings.loss == "dapo" else length * len(rollouts))
            fields = {"advantages": one.notes["advantage"], "shares": share, "sampled": one.log_probs}
            if one.notes["advantage"] or settings.beta:
                texts.append((one.prompt.ids, one.token_ids, fields))
        return texts

    def evaluate(self) -> dict[str, float]:
        """The rewards of one greedy answer to each prompt. Its `loss` is minus their mean."""
        rounds = (self.groups(number, 0, temperature=0) for number in range(self._plan.steps_per_epoch or 0))
        groups, means = self._scored(itertools.chain.from_iterable(rounds), step=0)
        figures = {name: float("nan") if mean is None else mean for name, mean in means.items()}
        tokens = sum(len(one.token_ids) for [one] in groups)
        return figures | {
            "loss": 0 - figures["reward"],
            "answer_length": tokens / len(groups),
            "tokens": tokens,
        }


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
