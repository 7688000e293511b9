"""Combinations of keys that can't work, or in which one key would silently do nothing."""

from collections.abc import Callable, Iterator

from kithara_lite import storage
from kithara_lite.config.objectives import SECTIONS, readers
from kithara_lite.config.schema import Config

MOST_TOKENS_AN_UPDATE = 2**26

_Need = tuple[str, str, Callable[[Config], object]]  # a key, what it needs, and whether that is there


def _optimizers(key: str, *names: str) -> _Need:
    return f"optimizer.{key}", f"optimizer.name: {' or '.join(names)}", lambda c: c.optimizer.name in names


def _objectives(key: str, names: list[str]) -> _Need:
    return f"train.{key}", f"train.objective: {' or '.join(names)}", lambda c: c.train.objective in names


NEEDS: list[_Need] = [
    ("model.quantize", "lora or model.adapter", lambda c: c.lora or c.model.adapter),
    (
        "model.attention_block",
        "model.attention: auto or splash",
        lambda c: c.model.attention in ("auto", "splash"),
    ),
    ("model.offload_activations", "a model.remat other than none", lambda c: c.model.remat != "none"),
    *(_objectives(key, names) for key, names in readers()),
    ("train.eval_every", "data.eval", lambda c: c.data.eval),
    ("train.early_stopping", "data.eval and train.eval_every", lambda c: c.data.eval and c.train.eval_every),
    ("checkpoint.keep_best", "data.eval", lambda c: c.data.eval),
    ("evaluation.metrics", "data.eval", lambda c: c.data.eval),
    (
        "evaluation.best_by",
        "checkpoint.keep_best or train.early_stopping",
        lambda c: c.checkpoint.keep_best or c.train.early_stopping,
    ),
    ("report.profile_after", "report.profile_steps", lambda c: c.report.profile_steps),
    _optimizers("b1", "adamw", "lion", "sgd"),
    _optimizers("b2", "adamw", "lion"),
    _optimizers("eps", "adamw"),
    _optimizers("momentum_dtype", "adamw", "lion", "sgd"),
]


def conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Each key at fault, with the cause and the fix."""
    for key, need, is_met in NEEDS:
        section_name, name = key.split(".")
        section = getattr(config, section_name)
        default = type(section).model_fields[name].default
        if getattr(section, name) != default and not is_met(config):
            undo = "null" if default is None else str(default).lower()
            yield key, f"{key} works only with {need}. Set that, or remove the key ({key}={undo})."
    for name, kind in SECTIONS.items():
        if name != config.train.objective and getattr(config, name) != kind():
            yield name, f"{name} works only with train.objective: {name}. Set that, or remove its keys."
    if problem := config.method.problem():
        yield "train.objective", problem
    if storage.is_remote(config.cache_dir or ""):
        yield "cache_dir", "cache_dir is memory-mapped, so it can't be in a bucket. Give a local folder."
    for key in ("batch_size", "per_device_batch_size"):
        rows = getattr(config.train, key)
        if isinstance(rows, int) and (
            problem := too_many_rows(f"train.{key}", rows, config.data.first_seq_len)
        ):
            yield f"train.{key}" if rows > 1 else "data.seq_len", problem


def too_many_rows(name: str, rows: int, seq_len: int) -> str | None:
    if rows * seq_len <= MOST_TOKENS_AN_UPDATE:
        return None
    return (
        f"{name} is {rows:,} rows of {seq_len:,} tokens, and an update holds {MOST_TOKENS_AN_UPDATE:,} "
        "tokens at most. Lower one of the two."
    )
