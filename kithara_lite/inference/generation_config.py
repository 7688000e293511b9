"""What a model's generation_config.json asks of decoding. Each key that would change transformers' tokens
is applied, named as unused, or refused."""

import json

from kithara_lite.console import say
from kithara_lite.inference.sampling import Processors
from kithara_lite.models.settings import Settings

# Each with the value, beside null, at which it does nothing.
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


def read_processors(settings: Settings) -> Processors:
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
