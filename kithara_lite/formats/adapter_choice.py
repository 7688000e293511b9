"""Which adapter a config asks for: a new one, an existing one, or none."""

from dataclasses import replace

from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.errors import UserError
from kithara_lite.formats.peft import read_adapter_spec
from kithara_lite.models.spec import LoraSpec


def lora_from_config(config: Config) -> LoraSpec | None:
    """An existing adapter's shape and scale stand. Only its dropout may be set anew."""
    asked = LoraSpec.from_config(config.lora) if config.lora else None
    if config.model.adapter is None:
        return asked
    stored = read_adapter_spec(config.model.adapter)
    if config.lora is None:
        return stored
    # A resolved config spells out every key, so a default counts as not asked for.
    unasked = LoraSpec.from_config(type(config.lora)())
    for key in ("rank", "alpha", "targets", "rslora"):
        if getattr(asked, key) not in (getattr(stored, key), getattr(unasked, key)):
            raise UserError(
                f"lora.{key} is {getattr(asked, key)}, but the adapter {config.model.adapter} has "
                f"{getattr(stored, key)}. Set lora to null to go on with the adapter as it is."
            )
        if getattr(asked, key) != getattr(stored, key):
            say(f"lora.{key} is the adapter's own, {getattr(stored, key)}.")
    return replace(stored, dropout=config.lora.dropout or stored.dropout)
