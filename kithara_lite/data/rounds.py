"""Rounds of prompts for the model to answer, and the rows that its answers are packed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kithara_lite.config.checks import too_many_rows
from kithara_lite.console import warn
from kithara_lite.data.dataloader import BatchPlan, Dataloader
from kithara_lite.data.packing import Packing, empty_batch
from kithara_lite.errors import UserError

USUAL_PROMPTS, _HELD_OUT_PROMPTS = 8, 256
_ROOMY_ROW, _TEXTS_A_ROOMY_ROW = 1024, 4  # short texts share a row, so that it can be filled


@dataclass(frozen=True)
class Answering:
    """How a method that trains on the model's own answers wants them written."""

    max_new_tokens: int
    temperature: float
    prompts: int | None = None  # of a round. Default: the batch size
    generations: int = 1
    iterations: int = 1  # updates on a round

    def prompts_of(self, batch_size: int | str | None) -> int:
        return self.prompts or (batch_size if isinstance(batch_size, int) else USUAL_PROMPTS)


@dataclass(frozen=True)
class RoundSize:
    """A round at its largest, when every answer runs to its limit."""

    answering: Answering
    prompts: int
    longest_prompt: int
    seq_len: int
    packed: bool

    @property
    def answers(self) -> int:
        return self.prompts * self.answering.generations

    @property
    def longest_text(self) -> int:
        return min(self.seq_len, self.longest_prompt + self.answering.max_new_tokens)

    @property
    def row_length(self) -> int:
        roomy = max(self.longest_text, min(_TEXTS_A_ROOMY_ROW * self.longest_text, _ROOMY_ROW))
        return min(self.seq_len, math.ceil(roomy / 128) * 128) if self.packed else self.longest_text

    @property
    def rows(self) -> int:
        return math.ceil(self.answers / (self.row_length // self.longest_text))


class RoundLoader(Dataloader):
    """Its `batch_size` counts prompts. Held-out ones are answered once, so the last round may be short."""

    def __init__(self, loader: Dataloader, answering: Answering, held_out: bool = False) -> None:
        vars(self).update(vars(loader))
        if held_out:
            prompts = min(len(loader.dataset), _HELD_OUT_PROMPTS)
            answering = replace(answering, prompts=prompts, generations=1, iterations=1)
        self.answering, self.once, self.batch_size = (
            answering,
            held_out,
            answering.prompts_of(loader.batch_size),
        )
        if not held_out and answering.prompts and loader.batch_size not in (None, "auto", self.batch_size):
            warn(f"The batch size isn't used, as an update has {self.batch_size} prompts. Remove it.")

    def plan(self, rows_per_step: int, max_examples: int | None = None) -> "RoundPlan":
        return RoundPlan(self, rows_per_step, max_examples)


class RoundPlan(BatchPlan):
    """Which prompts are in each round. Its sizes and shares are those of the largest round."""

    def __init__(self, loader: RoundLoader, prompts: int, max_examples: int | None) -> None:
        dataset, answering = loader.dataset, loader.answering
        self._dataset = dataset = (
            dataset if max_examples is None else dataset.sample(max_examples, loader.seed)
        )
        self._seed, self.once = loader.seed if loader.shuffle else None, loader.once
        lengths = dataset.column("length").ravel() - 1
        self.size = size = RoundSize(
            answering, prompts, int(lengths.max()), dataset.max_seq_len, dataset.packed
        )
        if problem := too_many_rows("A round of answers", size.rows, size.row_length):
            raise UserError(problem)
        rounds, limits = math.ceil(len(lengths) / prompts), self.limits(lengths)
        self.rows_per_step, self.row_length, self.fill = size.rows, size.row_length, 1.0
        self.steps_per_epoch, self.sequence_count = rounds * answering.iterations, None
        self.row_count = self.steps_per_epoch * size.rows
        self.longest_example, self.typical_example = size.longest_text, float(np.mean(lengths + limits))
        self.trained_share = float(limits.mean() * size.answers / (size.rows * size.row_length))
        self.short_of_room = int((limits < answering.max_new_tokens).sum())

    def limits(self, prompt_lengths: np.ndarray) -> np.ndarray:
        """How many tokens may follow prompts of these lengths."""
        return np.minimum(self.size.answering.max_new_tokens, self.size.seq_len - prompt_lengths)

    def examples(self, number: int) -> list[int]:
        """Of a round, counted from 0. One that meets the end of an epoch is filled from the next."""
        count, every = self.size.prompts, self._dataset.examples
        places = range(number * count, (number + 1) * count)
        epochs_and_places = (divmod(place, len(every)) for place in places)
        return [
            int(every[_order(len(every), self._seed, epoch)[place]])
            for epoch, place in epochs_and_places
            if not (self.once and epoch)
        ]

    def packed(self, texts: Sequence[tuple[list[int], list[int], dict]]) -> dict[str, np.ndarray]:
        """A batch [rows, row_length], filled from its first row, of texts as (prompt, answer, fields).

        A field is a number, or one for each of the answer's tokens. It stands where they are the targets.
        """
        batch, lengths = empty_batch(self.size.rows, self.row_length), [len(a) + len(b) for a, b, _ in texts]
        packing = Packing(np.array(lengths), self.row_length, self.size.packed) if texts else None
        for row in range(packing.row_count if packing else 0):
            assert packing is not None
            start = 0
            for segment, number in enumerate(packing.row(row), 1):
                (prompt, answer, fields), end = texts[number], start + lengths[number]
                batch["tokens"][row, start:end] = prompt + answer
                batch["positions"][row, start:end] = np.arange(end - start)
                batch["segments"][row, start:end] = segment
                batch["targets"][row, start : end - 1] = (prompt + answer)[1:]
                for name, values in (fields | {"weights": 1}).items():
                    field = batch.setdefault(name, np.zeros_like(batch["weights"]))
                    field[row, end - 1 - len(answer) : end - 1] = values
                start = end
        return batch


@lru_cache(maxsize=2)
def _order(count: int, seed: int | None, epoch: int) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng([seed, 0, epoch]).permutation(count)
