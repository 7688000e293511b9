"""Choosing the next token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.errors import UserError


class Sampling(NamedTuple):
    """Values and not constants of the program, so changing them compiles nothing."""

    temperature: float
    top_k: int
    top_p: float


def choose_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling | None:
    """None means greedy, which is what no setting or a temperature of 0 asks for."""
    if temperature is not None and not temperature >= 0:
        raise UserError(f"temperature is {temperature}. Give 0 for greedy decoding, or a positive number.")
    if top_k is not None and top_k < 1:
        raise UserError(f"top_k is {top_k}. Give 1 or more.")
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError(f"top_p is {top_p}. Give a number above 0 and up to 1.")
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return None
    return Sampling(float(temperature or 1), min(top_k or 2**31, 2**31 - 1), float(top_p or 1))


def allowed_logits(logits: Array, sampling: Sampling) -> Array:
    """[rows, vocab] after temperature, then top-k, then top-p, with -inf for the tokens left out."""
    logits = logits / sampling.temperature
    ranked = jnp.sort(logits, axis=-1, descending=True)
    in_top_k = jnp.arange(ranked.shape[-1]) < sampling.top_k
    probs = jax.nn.softmax(jnp.where(in_top_k, ranked, -jnp.inf))
    in_top_p = (jnp.cumsum(probs, axis=-1) - probs < sampling.top_p) | (sampling.top_p == 1)
    lowest = jnp.where(in_top_k & in_top_p, ranked, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= lowest, logits, -jnp.inf)


def next_tokens(logits: Array, sampling: Sampling | None, keys: Array) -> Array:
    """`keys` has one key a row."""
    if sampling is None:
        return logits.argmax(-1)
    return jax.vmap(jax.random.categorical)(keys, allowed_logits(logits, sampling))
