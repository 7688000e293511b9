"""Group relative policy optimisation (Shao et al., 2024), with the losses of DAPO, Dr. GRPO and GSPO."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.config.objectives import GrpoConfig
from kithara_lite.data.batches.rollouts import RolloutConfig
from kithara_lite.models.decoder import DecoderPredictions, at_temperature
from kithara_lite.models.network import Batch, Predictions
from kithara_lite.objectives.rewards import RewardedRollouts
from kithara_lite.scoring.scorers import known_as
from kithara_lite.training.feed import BatchSource
from kithara_lite.training.model import FrozenModel, ModelFacts
from kithara_lite.training.objective import Forward, Objective, Sums
from kithara_lite.training.rows import Rows


@dataclass(frozen=True)
class GRPO(Objective):
    """A token carries its answer's advantage, and in `loss_weights` its own weight in the update's loss."""

    settings: GrpoConfig
    # The reference model of the KL term. Without one here, it is the model with its adapter off.
    frozen_models: Mapping[str, FrozenModel] = field(default_factory=dict)

    data = "prompts"
    default_rates = (3e-4, 1e-5)

    def sums(self, model: Forward, batch: Batch) -> Sums:
        settings, weights, advantages = self.settings, batch["weights"], batch["advantages"]

        if settings.iterations == 1 and not settings.beta:
            return {"loss": _on_policy_loss(at_temperature(model(batch), settings.temperature), batch)}

        def log_probs_of(predictions: Predictions) -> Array:
            return at_temperature(predictions, settings.temperature).log_probs()

        if settings.beta:  # first, while the trained pass holds no memory
            start = model.frozen_model("start", batch) if self.frozen_models else model.without_adapter(batch)
            reference = log_probs_of(start)
        log_probs = log_probs_of(model(batch))
        sampled = batch["sampled"] if settings.iterations > 1 else jax.lax.stop_gradient(log_probs)
        log_ratios = log_probs - sampled
        ratios = jnp.exp(_answer_means(log_ratios, batch) if settings.loss == "gspo" else log_ratios)
        clipped = jnp.clip(ratios, 1 - settings.epsilon, 1 + settings.epsilon)
        losses, sums = -jnp.minimum(ratios * advantages, clipped * advantages), {}
        if settings.iterations > 1:
            sums["clipped"] = (clipped * advantages < ratios * advantages).sum()
        if settings.beta:  # Schulman's k3. With the ratio, its gradient is that of the KL itself
            kl = (jnp.expm1(reference - log_probs) - (reference - log_probs)) * jnp.exp(log_ratios)
            losses, sums["kl"] = losses + settings.beta * kl, (kl * weights).sum()
        return sums | {"loss": (losses * batch["loss_weights"]).sum()}

    def counts(self, batch: Batch) -> Sums:
        return {"loss": jnp.ones(())} | dict.fromkeys(("kl", "clipped"), batch["weights"].sum())

    @property
    def batch_fields(self) -> tuple[str, ...]:
        return ("advantages", "loss_weights", *["sampled"] * (self.settings.iterations > 1))

    @property
    def reference_passes(self) -> int:
        return 1 if self.settings.beta else 0

    @property
    def rollout(self) -> RolloutConfig:
        keys = {"max_new_tokens", "temperature", "prompts", "generations", "iterations"}
        return RolloutConfig(**self.settings.model_dump(include=keys))

    def batches(self, rows: Rows) -> BatchSource:
        return RewardedRollouts(rows, self.settings)

    def evaluator(self, rows: Rows) -> Callable[[], dict[str, float]]:
        return RewardedRollouts(rows, self.settings).evaluate

    def for_run(self, model: ModelFacts, stored: Mapping[str, Any]) -> Self:
        model.decoder_spec("GRPO")
        is_base = "the frozen model start" not in stored if stored else model.is_as_pretrained
        needs_copy = self.settings.beta and not (model.lora and is_base)
        return replace(self, frozen_models={"start": "start"}) if needs_copy else self

    def identity(self) -> dict[str, Any]:
        settings = self.settings.model_dump(exclude={"reward_timeout"})
        settings["rewards"] = known_as(self.settings.rewards, "grpo.rewards")
        return super().identity() | {f"grpo.{key}": value for key, value in settings.items()}


def _on_policy_loss(predictions: DecoderPredictions, batch: Batch) -> Array:
    """Every ratio is 1, so the gradient is a weighted cross-entropy's, which takes one sweep of the head."""
    effects = batch["advantages"] * batch["loss_weights"]
    largest = jnp.maximum(jnp.abs(effects).max(), 1e-30)  # the sweep wants weights of about 1
    weighted = largest * replace(predictions, batch=batch | {"weights": effects / largest}).cross_entropy()
    return weighted - jax.lax.stop_gradient(weighted) - effects.sum()


def _answer_means(values: Array, batch: Batch) -> Array:
    """[rows, seq]: in each position, the mean over the trained tokens of its answer."""

    def of_row(values: Array, weights: Array, segments: Array) -> Array:
        total, count = (
            jax.ops.segment_sum(x, segments, len(segments) + 1) for x in (values * weights, weights)
        )
        return (total / jnp.maximum(count, 1))[segments]

    return jax.vmap(of_row)(values, batch["weights"], batch["segments"])


OBJECTIVE = GRPO
