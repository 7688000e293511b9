"""Odds ratio preference optimisation (Hong et al., 2024): supervised tuning and preference in one loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.models.network import Batch
from kithara_lite.objectives.pairs import PairObjective
from kithara_lite.training.objective import Forward, Sums


@dataclass(frozen=True)
class ORPO(PairObjective):
    beta: float

    def sums(self, model: Forward, batch: Batch) -> Sums:
        tuned = _tuned_positions(batch)
        log_probs = model(batch | {"weights": jnp.maximum(batch["weights"], tuned)}).log_probs()
        chosen, rejected = self.answer_means(log_probs, batch)
        losses = -jax.nn.log_sigmoid(_log_odds(chosen) - _log_odds(rejected))
        sums = self.pair_sums(batch, self.beta * (chosen - rejected), odds_ratio_loss=losses)
        return sums | {"nll_loss": -(log_probs * tuned).sum()}

    def counts(self, batch: Batch) -> Sums:
        return super().counts(batch) | {"nll_loss": _tuned_positions(batch).sum()}

    def loss(self, means: Mapping[str, Any]) -> Any:
        return means["nll_loss"] + self.beta * means["odds_ratio_loss"]


def _tuned_positions(batch: Batch) -> Array:
    """[rows, seq]: the chosen sequences' positions that have a target. As in TRL, the prompt's count too."""
    segments = batch["segments"]
    return (segments % 2 == 1) & (jnp.roll(segments, -1, axis=-1) == segments)


def _log_odds(log_probs: Array) -> Array:
    """log(p / (1 - p)), kept finite for an answer that is certain and for places that hold no pair."""
    log_probs = jnp.minimum(log_probs, -1e-7)
    return log_probs - jnp.log(-jnp.expm1(log_probs))


OBJECTIVE = ORPO
