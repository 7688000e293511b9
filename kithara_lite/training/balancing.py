"""The load balancing loss of a mixture of experts, which the step adds to any objective's.

It is a product of two means over tokens, so taken over a micro-batch it would depend on how an update is cut
up. It is taken over each row, which is the same everywhere.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.errors import UserError
from kithara_lite.models.blocks.experts import PICKS, PROBABILITIES, Router
from kithara_lite.models.decoder import Decoder, DecoderPredictions
from kithara_lite.models.network import Network, Predictions

LOSS, LOAD = "router_loss", "expert_load"


def router_weight(setting: str | float, network: Network) -> float | None:
    """`train.router_loss` as a number, or None for a model without experts."""
    if isinstance(network, Decoder) and network.spec.blocks(Router):
        return network.spec.router_loss if setting == "auto" else float(setting)
    if setting not in ("auto", 0):
        raise UserError(f"train.router_loss is {setting}, but the model has no experts. Remove the key.")
    return None


def router_sums(predictions: Predictions) -> dict[str, Array]:
    """Each row's loss times its real tokens, summed; and each expert's picks [layers, experts]."""
    assert isinstance(predictions, DecoderPredictions)
    picks, probabilities = (predictions.layer_outputs[name] for name in (PICKS, PROBABILITIES))
    tokens = jnp.maximum(jnp.count_nonzero(predictions.batch["segments"], axis=1), 1)
    # As in transformers, for which the configs' weights are meant, the means are over the layers too.
    by_row = (jax.lax.stop_gradient(picks).mean(0) * probabilities.mean(0)).sum(-1) / tokens
    return {LOSS: picks.shape[-1] * by_row.sum(), LOAD: picks.sum(1)}


def router_metrics(sums: Mapping[str, Array], tokens: Array) -> dict[str, Array]:
    """From an update's sums. The load is the busiest expert's over an even share, averaged over layers."""
    load = sums[LOAD].max(-1) / jnp.maximum(sums[LOAD].mean(-1), 1e-9)
    return {LOSS: sums[LOSS] / tokens, LOAD: load.mean()}
