"""Choosing the next token, with no sort of the vocabulary and few random numbers."""

import json
import math
import secrets
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.models.settings import Settings
from kithara_lite.parallel.hosts import from_first_host

_GROUP = 128  # tokens; a TPU's lanes
# Keys of generation_config.json, each with the value, beside null, at which it does nothing.
_SAMPLING: dict[str, object] = {
    "do_sample": False, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "top_h": None, "typical_p": 1,
    "epsilon_cutoff": 0, "eta_cutoff": 0,
}  # fmt: skip
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1, "penalty_alpha": 0, "dola_layers": None, "guidance_scale": 1, "sequence_bias": [],
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "bad_words_ids": [], "force_words_ids": [], "constraints": [], "min_length": 0, "min_new_tokens": 0,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "watermarking_config": None, "token_healing": False, "stop_strings": [], "max_time": None,
}  # fmt: skip


class Sampling(NamedTuple):
    """These are inputs of the compiled program, so changing them compiles nothing."""

    temperature: float
    top_k: int | None
    top_p: float | None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Processors:
    """transformers' logits processors, which come before the temperature. They follow from the model, so
    they are constants of the program, and one that isn't set costs nothing."""

    repetition_penalty: float | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()  # at an answer's first token alone

    def applied(self, logits: Array, is_seen: Array | None, is_first: Array) -> Array:
        """logits and `is_seen`, which marks the tokens of a row's text, are [rows, vocab]. `is_first` is
        [rows]."""
        if (penalty := self.repetition_penalty) is not None:
            assert is_seen is not None
            logits = jnp.where(is_seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        for ids, where in ((self.suppress_tokens, True), (self.begin_suppress_tokens, is_first[:, None])):
            if ids:
                logits = jnp.where(np.isin(np.arange(logits.shape[-1]), ids) & where, -jnp.inf, logits)
        return logits


def read_processors(settings: Settings) -> Processors:
    """Each key of generation_config.json that would change the tokens is applied, named or refused."""
    for key in _switched_on(settings, _UNSUPPORTED):
        settings.refuse(
            key,
            "that isn't supported. To generate without the file's settings, give --no-generation-config, or "
            "in Python use_generation_config=False",
        )
    if unused := [f"{key}: {json.dumps(settings.get(key))}" for key in _switched_on(settings, _SAMPLING)]:
        say(
            f"The model's own sampling settings ({', '.join(unused)}) aren't used. Decoding is greedy, or "
            "by the temperature, top-k and top-p that you give.",
            "dim",
        )
    penalty = settings.optional_number("repetition_penalty")
    suppressed = (_token_ids(settings, key) for key in ("suppress_tokens", "begin_suppress_tokens"))
    return Processors(None if penalty == 1 else penalty, *suppressed)


def _switched_on(settings: Settings, neutral: dict[str, object]) -> list[str]:
    return [key for key, value in neutral.items() if settings.get(key) not in (None, value)]


def _token_ids(settings: Settings, key: str) -> tuple[int, ...]:
    ids = settings.get(key) or []
    if not isinstance(ids, list) or any(type(one) is not int for one in ids):
        settings.refuse(key, "must be a list of token ids")
    return tuple(ids)


def choose_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling | None:
    """None means greedy, which is what no setting or a temperature of 0 asks for."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise UserError(f"temperature is {temperature}. Give 0 for greedy decoding, or a positive number.")
    if top_k is not None and top_k < 1:
        raise UserError(f"top_k is {top_k}. Give 1 or more.")
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError(f"top_p is {top_p}. Give a number above 0 and up to 1.")
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return None
    coldest = 1e-20  # as good as greedy, and logits divided by it are still within float32
    return Sampling(
        max(float(temperature or 1), coldest),
        top_k and min(top_k, 2**31 - 1),
        None if top_p in (None, 1) else max(top_p or 0.0, coldest),
    )


def choose_seed(seed: int | None, sampling: Sampling | None) -> int:
    """A new one if none is given. The first host draws it, since all must choose the same tokens."""
    if seed is None and sampling:
        return from_first_host(lambda: secrets.randbits(32))
    return seed or 0


def only_allowed(logits: Array, masks: Array) -> Array:
    """[rows, vocab] with -inf where `masks` [rows, vocab / 32] has no bit. A suppressed token is left as a
    last resort, since the constraint may allow no other."""
    bits = (masks[:, :, None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(masks), -1)[:, : logits.shape[1]], jnp.maximum(logits, -1e9), -jnp.inf)


def next_tokens(
    logits: Array, processed: Array, sampling: Sampling | None, keys: Array
) -> tuple[Array, Array]:
    """Tokens chosen by the `processed` logits, and their log-probabilities by the model's own.

    Both logits are [rows, vocab]. The keys and both results are [rows].
    """
    if sampling is None:
        groups = _in_groups(processed)  # a CPU's argmax is far slower than its max
        group = groups.max(-1).argmax(-1)
        tokens = group * _GROUP + groups[jnp.arange(len(groups)), group].argmax(-1)
    else:
        logits = logits / sampling.temperature
        tokens = jax.vmap(_draw)(keys, allowed_logits(processed / sampling.temperature, sampling))
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
    return tokens, chosen - jax.nn.logsumexp(logits, axis=-1)


def allowed_logits(logits: Array, sampling: Sampling) -> Array:
    """[rows, vocab] after top-k and then top-p, with -inf for the tokens left out."""
    if sampling.top_k is not None:
        logits = _likeliest(logits, 1, sampling.top_k)
    if sampling.top_p is not None:
        logits = _likeliest(logits, jax.nn.softmax(logits), sampling.top_p)
    return logits


def _likeliest(logits: Array, weights: Array | int, total: float) -> Array:
    """Top-k and top-p filtering: keep a token if the likelier ones together weigh less than `total`.

    The lowest logit that is kept is found by a binary search over its bits, which needs no sort.
    """
    bits = lax.bitcast_convert_type(jnp.asarray(logits, jnp.float32), jnp.uint32)
    ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))  # in the order of the floats

    def try_bit(number: Array, lowest: Array) -> Array:
        higher = lowest | (jnp.uint32(2**31) >> number.astype(jnp.uint32))
        is_enough = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= total
        return jnp.where(is_enough, higher, lowest)

    lowest = lax.fori_loop(0, 32, try_bit, jnp.zeros((len(logits), 1), jnp.uint32))
    return jnp.where(ranks >= lowest, logits, -jnp.inf)


def _draw(key: Array, logits: Array) -> Array:
    """A group of tokens by its total, and then a token in it. Both by Gumbel's trick, where a rounding error
    seldom changes the winner; in a cumulative sum it would move every later token's border."""
    groups = _in_groups(logits)
    first, second = jax.random.split(key)
    group = jax.random.categorical(first, jax.nn.logsumexp(groups, axis=-1))
    return group * _GROUP + jax.random.categorical(second, groups[group])


def _in_groups(logits: Array) -> Array:
    """[..., vocab] -> [..., groups, _GROUP]."""
    *rows, vocab = logits.shape
    whole = jnp.pad(logits, [(0, 0)] * len(rows) + [(0, -vocab % _GROUP)], constant_values=-jnp.inf)
    return whole.reshape(*rows, -1, _GROUP)
