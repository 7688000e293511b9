"""From the model's answers to their rewards, their advantages, and their weights in GRPO's loss."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import jax
import numpy as np

from kithara_lite.config.objectives import GrpoConfig
from kithara_lite.console import warn
from kithara_lite.data.batches.rollouts import answer_example
from kithara_lite.data.example import Example
from kithara_lite.data.prompts import Prompt
from kithara_lite.errors import UserError
from kithara_lite.parallel.hosts import failing_together
from kithara_lite.reporting.records import Record
from kithara_lite.scoring.calling import Caller, Scores
from kithara_lite.scoring.scorers import Scorer, load_scorers
from kithara_lite.scoring.watchdog import Oversight
from kithara_lite.training.rollouts import Rollout, Rollouts
from kithara_lite.training.rows import Rows
from kithara_lite.training.stopping import on_each_host

_IDLE_ROUNDS = 10  # in a row, after which a warning is due again


def advantages(rewards: list[float | None]) -> list[float]:
    """Of one prompt's answers. One that no function scored is left out of the comparison, and gets 0."""
    known = np.array([reward for reward in rewards if reward is not None])
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = known.mean(), known.std(ddof=1) + 1e-4
    return [0.0 if reward is None else float((reward - mean) / spread) for reward in rewards]


def unscored_rows(scorers: Sequence[Scorer], prompts: Sequence[Prompt]) -> list[str]:
    """A line for each reward that leaves rows out. Rewards that could score no row at all are refused."""
    counts = {one.name: sum(not one.applies_to(prompt.expected) for prompt in prompts) for one in scorers}
    for scorer in scorers:
        if scorer.needs_expected and all(one.expected is None for one in prompts):
            raise UserError(
                f"grpo.rewards: {scorer.name} applies to no row, as it compares with the row's answer and no "
                "row has one. Add a column named answer, or set data.completion."
            )
    first = f"The first expected answer is {prompts[0].expected!r:.100} ({prompts[0].place})."
    if all(count == len(prompts) for count in counts.values()):
        raise UserError(
            f"grpo.rewards: {' and '.join(counts)} applies to no row, as none has an expected answer of its "
            f"kind. {first} Choose another reward, or name the answers in data.completion."
        )
    return [
        f"The reward {name} applies to no row. {first}"
        if count == len(prompts)
        else f"Rows that the reward {name} doesn't apply to: {count:,} of {len(prompts):,}."
        for name, count in counts.items()
        if count
    ]


class RewardedRollouts(Rollouts):
    def __init__(self, rows: Rows, settings: GrpoConfig) -> None:
        super().__init__(rows)
        self._settings, self._idle_rounds = settings, 0
        with failing_together():
            self._scorers = load_scorers(settings.rewards, "grpo.rewards")
        for line in unscored_rows(self._scorers, self._dataset.read_prompts()):
            warn(f"In the held-out data: {line}" if self._plan.once else line)
        for scorer in self._scorers:
            scorer.warm_up()
        self._values: dict[str, set[float | None]] = {one.name: set() for one in self._scorers}
        self._rounds = 0  # of this process

    def _score(self, groups: list[list[Rollout]], step: int) -> Record:
        """Each host scores a share of the groups."""
        mine = range(jax.process_index(), len(groups), jax.process_count())

        def score(oversight: Oversight) -> list[Any]:
            caller = Caller("reward", self._settings.reward_timeout, step, self._rows.last_step, oversight)
            scores = caller.score(self._scorers, [[one.answer for one in groups[n]] for n in mine])
            return [(n, (self._notes(one), one.logged)) for n, one in zip(mine, scores, strict=True)]

        results = [result for _, result in sorted(itertools.chain(*on_each_host(score)))]
        figures: dict[str, list[float | None]] = {"reward": []}
        for group, (notes, logged) in zip(groups, results, strict=True):
            for one, note in zip(group, notes, strict=True):
                one.notes.update(note)
                figures["reward"].append(note["reward"])
                for name, value in note["rewards"].items():
                    figures.setdefault(f"reward_{name}", []).append(value)
            for name, values in logged.items():
                figures.setdefault(f"logged_{name}", []).extend(values)
        return {name: _mean(values) for name, values in figures.items()}

    def _notes(self, scores: Scores) -> list[Record]:
        """What each answer of a group adds to its line of rollouts.jsonl."""
        weights, notes = self._settings.reward_weights or [1.0] * len(self._scorers), list[Record]()
        for number, values in enumerate(zip(*scores.values.values(), strict=True)):
            terms = [a * b for a, b in zip(values, weights, strict=True) if a is not None]
            extras = {name: str(column[number]) for name, column in scores.extras.items()}
            parts = dict(zip(scores.values, values, strict=True))
            notes.append({"reward": sum(terms) if terms else None, "rewards": parts})
            notes[-1] |= {"extras": extras} if extras else {}
        return notes

    def _name_constant_rewards(self, groups: list[list[Rollout]]) -> None:
        """A function that hides its own failure, or looks for a tag that isn't there, shows only so."""
        self._rounds += 1
        for name, seen in self._values.items():
            if len(seen) < 2:
                seen.update(one.notes["rewards"][name] for group in groups for one in group)
            if len(seen) == 1 and self._rounds in (1, _IDLE_ROUNDS):
                [value], rounds = seen, "first round" if self._rounds == 1 else f"first {_IDLE_ROUNDS} rounds"
                warn(
                    f"The reward {name} never varies: it gave {'None' if value is None else f'{value:g}'} to "
                    f"every answer of the {rounds}, and so teaches nothing. Check it against rollouts.jsonl."
                )

    def _judge(self, groups: list[list[Rollout]], step: int) -> Record:
        measured = self._score(groups, step)
        self._name_constant_rewards(groups)
        for group in groups:
            for one, advantage in zip(group, advantages([one.notes["reward"] for one in group]), strict=True):
                one.notes["advantage"] = advantage
        idle = fmean(not any(one.notes["advantage"] for one in group) for group in groups)
        self._idle_rounds = self._idle_rounds + 1 if idle == 1 else 0
        if self._idle_rounds == (1 if step == 0 else _IDLE_ROUNDS):
            rounds = "step 1" if step == 0 else f"the last {_IDLE_ROUNDS} rounds"
            mean = "none" if measured["reward"] is None else f"{measured['reward']:.3g}"
            warn(
                f"No signal in {rounds}: each prompt's answers all got the same reward (the mean is {mean}), "
                "so nothing can be learned. Read rollouts.jsonl. Add a reward that gives partial credit, use "
                "easier or harder prompts, or raise grpo.temperature or grpo.generations."
            )
        return measured | {"no_signal": idle}

    def _examples(self, rollouts: list[Rollout]) -> list[Example]:
        """Without a KL term, an answer with no advantage has no gradient. It only counts in the divisor."""
        settings, tokens = self._settings, sum(len(one.token_ids) for one in rollouts)
        examples = []
        for one in rollouts:
            length = settings.max_new_tokens if settings.loss == "dr_grpo" else len(one.token_ids)
            weight = 1 / (tokens if settings.loss == "dapo" else length * len(rollouts))
            fields = {"advantages": one.notes["advantage"], "loss_weights": weight, "sampled": one.log_probs}
            if one.notes["advantage"] or settings.beta:
                examples.append(answer_example(one.prompt.ids, one.token_ids, fields))
        return examples

    def evaluate(self) -> dict[str, float]:
        """The rewards of one greedy answer to each prompt. Its `loss` is minus their mean."""
        rounds = (self.groups(number, 0, temperature=0) for number in range(self._plan.steps_per_epoch or 0))
        groups = list(itertools.chain.from_iterable(rounds))
        means = self._score(groups, step=0)
        figures = {name: float("nan") if mean is None else mean for name, mean in means.items()}
        tokens = sum(len(one.token_ids) for [one] in groups)
        return figures | {
            "loss": 0 - figures["reward"],
            "answer_length": tokens / len(groups),
            "tokens": tokens,
        }


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
