"""What the model answers to held-out prompts."""

from kithara_lite.config.schema import ReportConfig
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.reporting.result import Sample
from kithara_lite.training.trainable import Trainable

SPARE_ANSWER_TOKENS = 4


class ExactMatch:
    """How many greedy answers equal the expected ones, but for white space at the ends."""

    def __init__(self, model: Trainable, dataset: Dataset) -> None:
        self._model, self._dataset, self._pairs = model, dataset, dataset.prompts()
        if not self._pairs:
            raise UserError("Exact match needs prompts with answers, and data.eval is plain text.")

    def __call__(self) -> dict[str, float]:
        # An answer that runs on past the longest expected one can't match, so it needn't be finished.
        most_tokens = int(self._dataset.column("trained").max()) + SPARE_ANSWER_TOKENS
        prompts, expected = zip(*self._pairs, strict=True)
        answers = self._model._answer(prompts, most_tokens, self._dataset)
        matches = [one.strip() == other.strip() for one, other in zip(answers, expected, strict=True)]
        return {"exact_match": sum(matches) / len(matches)}


class Samples:
    """A few held-out prompts, to answer before and after training."""

    def __init__(self, model: Trainable, dataset: Dataset, config: ReportConfig) -> None:
        self._model, self._dataset, self._most_tokens = model, dataset, config.sample_tokens
        self._pairs = dataset.prompts(config.samples) if config.samples else []

    def answers(self) -> list[str]:
        prompts = [prompt for prompt, _ in self._pairs]
        return self._model._answer(prompts, self._most_tokens, self._dataset) if prompts else []

    def compared_with(self, before: list[str]) -> list[Sample]:
        """`before` is dropped if a resumed run has another number of samples, and so other prompts."""
        earlier = before if len(before) == len(self._pairs) else [None] * len(self._pairs)
        return [
            Sample(self._dataset.tokenizer.decode(prompt), expected, first, last)
            for (prompt, expected), first, last in zip(self._pairs, earlier, self.answers(), strict=True)
        ]
