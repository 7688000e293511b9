"""Combinations of keys that can't work, or in which one key would silently do nothing."""

from collections.abc import Iterator

from kithara_lite.config.schema import Config

_OPTIMIZERS_USING = {
    "b1": ("adamw", "lion", "sgd"),
    "b2": ("adamw", "lion"),
    "eps": ("adamw",),
    "momentum_dtype": ("adamw", "lion", "sgd"),
}


def conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Each key at fault, with the cause and the fix."""
    model, optimizer = config.model, config.optimizer
    has_eval = config.data.eval is not None
    # key, whether what it needs is there, and what that is
    needs = [
        ("model.quantize", bool(config.lora or model.adapter), "lora or model.adapter"),
        ("model.attention_block", model.attention in ("auto", "splash"), "model.attention: auto or splash"),
        ("train.beta", config.train.objective == "dpo", "train.objective: dpo"),
        ("train.eval_every", has_eval, "data.eval"),
        ("train.early_stopping", has_eval, "data.eval"),
        ("train.early_stopping", config.train.eval_every is not None, "train.eval_every"),
        ("checkpoint.keep_best", has_eval, "data.eval"),
        ("report.profile_after", config.report.profile_steps > 0, "report.profile_steps"),
    ]
    needs += [
        (f"optimizer.{key}", optimizer.name in names, f"optimizer.name: {' or '.join(names)}")
        for key, names in _OPTIMIZERS_USING.items()
    ]
    for key, is_met, need in needs:
        section_name, name = key.split(".")
        section = getattr(config, section_name)
        default = type(section).model_fields[name].default
        if not is_met and getattr(section, name) != default:
            undo = "null" if default is None else str(default).lower()
            yield key, f"{key} works only with {need}. Set that, or remove the key ({key}={undo})."
