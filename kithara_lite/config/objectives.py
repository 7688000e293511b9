"""The training methods by name, each with the keys of `train` that it reads.

`objectives/NAME.py` holds the method itself, and is given those keys' values. One with many keys has a
section of its own instead, and is given that as `settings`.
"""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, create_model

from kithara_lite.config.methods import DistillConfig, GrpoConfig, MethodSection
from kithara_lite.config.section import Section


def key(name: str, default: Any, meaning: str, kind: Any = NonNegativeFloat) -> dict[str, Any]:
    return {name: (kind, Field(default, description=meaning))}


BETA = key("beta", 0.1, "The scale of a preference objective's rewards.", PositiveFloat)
REFERENCE = key(
    "reference",
    "start",
    "What the model is held to: `start`, itself with any `model.adapter`, or the bare `base`.",
    Literal["start", "base"],
)

OBJECTIVES: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": BETA | REFERENCE,
    "simpo": BETA | key("margin", 0.5, "SimPO's target margin between the two rewards."),
    "orpo": BETA,
    "distill": {},
    "grpo": {},
}
SECTIONS: dict[str, type[MethodSection]] = {"distill": DistillConfig, "grpo": GrpoConfig}
USUAL_FOR_PAIRS = "dpo"

_KEYS = {name: field for keys in OBJECTIVES.values() for name, field in keys.items()}
_NAME = key("objective", "sft", "The method. `sft` is also for plain text.", Literal[tuple(OBJECTIVES)])
ObjectiveKeys: Any = create_model("ObjectiveKeys", __base__=Section, **_NAME, **_KEYS)


def readers() -> Iterator[tuple[str, list[str]]]:
    """Each of those keys, with the objectives that read it."""
    for name in _KEYS:
        yield name, [objective for objective, keys in OBJECTIVES.items() if name in keys]
