"""Scoring a model on data: the objective that the data calls for, and the held-out loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kithara_lite.api.trainable import Trainable
from kithara_lite.config.schema import ReportConfig
from kithara_lite.console import say
from kithara_lite.data.dataloader import Dataloader
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.models.network import Network
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.reporting.events import Sample
from kithara_lite.training.batch_shape import BatchShape
from kithara_lite.training.evaluation import Evaluator, sequence_log_probs
from kithara_lite.training.feed import BatchSource
from kithara_lite.training.objectives import DPO, CustomLoss, Objective
from kithara_lite.training.references import KeptReferences, WithReference

SPARE_ANSWER_TOKENS = 4


def choose_objective(dataset: Dataset, beta: float, loss: Callable[..., Any] | None = None) -> Objective:
    if loss and dataset.is_preference:
        raise UserError("A custom loss is taken over tokens, and can't be used with preference pairs.")
    return DPO(beta) if dataset.is_preference else CustomLoss(loss) if loss else Objective()


@dataclass(frozen=True)
class _CheckedStream:
    """Only a stream's first window is seen before the run."""

    source: BatchSource
    model: Trainable

    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        batch = self.source.batch(step, rows)
        self.model._check_ids(0, batch["tokens"].max())
        return batch


class Rows:
    """A dataloader's rows, as one model takes them."""

    def __init__(
        self, model: Trainable, loader: Dataloader, rows: int | None = None, max_examples: int | None = None
    ) -> None:
        """`rows` a step; by default, one pass over the devices."""
        mesh = model._network.mesh
        rows = rows or loader.per_device_batch_size * row_shards(mesh)
        self.plan = plan = loader.plan(rows, max_examples)
        self.network: Network = model._network_for(plan.longest_example, plan.trained_share)
        # With no adapter to switch off, the reference model is gone after the first update.
        needs_reference = loader.dataset.is_preference and self.network.without_adapter() is None
        extra_fields = ("reference",) if needs_reference else ()
        self.shape = BatchShape(mesh, rows, loader.per_device_batch_size, plan.row_length, 1, extra_fields)
        self._model, self._loader, self._max_examples = model, loader, max_examples

    def source(self, kept: KeptReferences | None = None) -> BatchSource:
        """Unless the reference is kept, call this while the model still has its first weights."""
        if self._loader.dataset.stream:
            return _CheckedStream(self.plan, self._model)
        if not self.shape.extra_fields:
            return self.plan
        name = f"{self._loader.dataset.fingerprint}-{self._max_examples or 'all'}"
        return WithReference(self.plan, kept.get(name, self._score) if kept else self._score())

    def _score(self) -> np.ndarray:
        say("Computing the reference log-probabilities.")
        one_pass = Rows(self._model, self._loader, max_examples=self._max_examples)
        steps, sequences = one_pass.plan.steps_per_epoch, one_pass.plan.sequence_count
        assert steps and sequences, "preference data is never streamed"
        return sequence_log_probs(
            self.network,
            self._model.frozen | self._model.trained,
            one_pass.plan,
            replace(one_pass.shape, extra_fields=()),
            steps,
            sequences,
        )


def make_evaluator(
    model: Trainable,
    loader: Dataloader,
    objective: Objective,
    max_examples: int | None = None,
    kept: KeptReferences | None = None,
) -> Evaluator:
    model._accept(loader.dataset, for_training=False)
    rows = Rows(model, loader, max_examples=max_examples)
    if rows.plan.steps_per_epoch is None:
        raise UserError("Held-out data can't be streamed: an evaluation has to reach its end.")
    return Evaluator(rows.network, objective, rows.source(kept), rows.shape, rows.plan.steps_per_epoch)


def exact_match_share(model: Trainable, dataset: Dataset) -> float:
    """How many greedy answers equal the expected ones, but for white space at the ends."""
    if not (pairs := dataset.prompts()):
        raise UserError("Exact match needs prompts with answers, and data.eval is plain text.")
    # An answer that runs on past the longest expected one can't match, so it needn't be finished.
    most_tokens = int(dataset.column("trained").max()) + SPARE_ANSWER_TOKENS
    answers = model._answer([prompt for prompt, _ in pairs], most_tokens, dataset)
    matches = [
        answer.strip() == expected.strip() for answer, (_, expected) in zip(answers, pairs, strict=True)
    ]
    return sum(matches) / len(matches)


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
