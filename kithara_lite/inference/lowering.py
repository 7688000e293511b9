"""The programs that generation runs, lowered with no weights loaded, for the planner and for checks."""

from collections.abc import Collection
from typing import NamedTuple

from jax.stages import Lowered

from kithara_lite.inference.batcher import Batcher
from kithara_lite.inference.layout import Shape, abstract_layout, choose_shape, for_decoding
from kithara_lite.inference.requests import Decoding, Load
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights


class LoweredPrograms(NamedTuple):
    decoder: Decoder  # on the mesh that generation uses
    shape: Shape
    weights: Weights  # abstract, as the programs take them
    programs: dict[str, Lowered]


def lowered_programs(
    network: Decoder,
    load: Load,
    device_bytes: int,
    names: Collection[str] = ("prefill", "decode"),
    decoding: Decoding | None = None,
) -> LoweredPrograms:
    """What `Engine.stream` would run for this load, greedily unless `decoding` says otherwise.

    `network` is the decoder as training has it, and its devices need only describe themselves.
    `device_bytes` is a device's memory that is free once the stored weights are loaded; it limits the rows.
    """
    (trained, frozen), decoder = network.abstract_weights(), for_decoding(network)
    shape, weights = choose_shape(decoder, frozen | trained, load, device_bytes), abstract_layout(decoder)
    batcher = Batcher(decoder, weights, shape, decoding or Decoding())
    return LoweredPrograms(decoder, shape, weights, {name: batcher.lower(name) for name in names})
