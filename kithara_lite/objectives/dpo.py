"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch
from kithara_lite.objectives.pairs import PairObjective
from kithara_lite.training.feed import BatchSource
from kithara_lite.training.model import ModelFacts
from kithara_lite.training.objective import Forward, Sums
from kithara_lite.training.rows import Rows


@dataclass(frozen=True)
class DPO(PairObjective):
    """The reference model is `base`, the model with its adapter off, or `start`, the model before its first
    update. No copy of the start is held: it scores every pair beforehand, and batches carry those scores."""

    beta: float
    reference: str
    has_adapter: bool = False

    def sums(self, model: Forward, batch: Batch) -> Sums:
        reference = batch["reference"] if self.batch_fields else model.without_adapter(batch).log_probs()
        chosen, rejected = self.answer_sums(model(batch).log_probs() - reference, batch)  # log-ratios
        margins = self.beta * (chosen - rejected)
        return self.pair_sums(batch, margins, loss=-jax.nn.log_sigmoid(margins))

    @property
    def batch_fields(self) -> tuple[str, ...]:
        return ("reference",) if self.reference == "start" else ()

    @property
    def reference_passes(self) -> int:
        return 0 if self.batch_fields else 1

    def batches(self, rows: Rows) -> BatchSource:
        def score() -> np.ndarray:
            say("Computing the reference log-probabilities.")
            return rows.sequence_log_probs()

        return _WithReference(rows, rows.kept("reference", score)) if self.batch_fields else rows

    def for_run(self, model: ModelFacts, stored: Mapping[str, Any]) -> Self:
        if model.lora is None:
            if self.reference == "base":
                raise UserError("train.reference=base switches the adapter off, and there is none.")
            return self
        starts_as_base = not stored.get("train.reference") if stored else model.is_as_pretrained
        return replace(self, has_adapter=True, reference="base" if starts_as_base else self.reference)

    def identity(self) -> dict[str, Any]:
        """Format 1 knows this method by its beta, and has the base as an adapter's reference."""
        from_adapter = self.has_adapter and self.reference == "start"
        return {"train.beta": self.beta, "train.reference": "start" if from_adapter else None}


@dataclass(frozen=True)
class _WithReference:
    """Batches that carry each sequence's reference log-probability at its first position."""

    source: BatchSource
    log_probs: np.ndarray

    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        batch = self.source.batch(step, rows)
        is_first = (batch["positions"] == 0) & (batch["segments"] > 0)
        return batch | {"reference": np.where(is_first, self.log_probs[batch["sequences"]], 0)}


OBJECTIVE = DPO
