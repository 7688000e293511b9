"""A vision tower and its projector as a value: their blocks, their weights, and the pass through them.

The pass has two stages. The tower turns patches into one vector for each image token, and the projector turns
those into the decoder's embeddings. Trained stages run inside the training step. Frozen ones run before it,
once an image, in inference/features.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.blocks.base import B, Block, Context, LoraSpec, WeightInfo, built
from kithara_lite.models.network import Weights
from kithara_lite.ops.blockwise_attention import Spans
from kithara_lite.parallel.sharding import by_rows, gathered

TOWER, PROJECTOR = STAGES = ("tower", "projector")
# Checkpoints store these prefixes of the weights' names. The second starts as the decoder's stacks do.
PREFIX, STACK_PREFIX = "vision.", "layers.vision."
USUAL_TILE = 256  # tokens, for estimates of memory and time


def is_vision(weight: str) -> bool:
    return weight.startswith((PREFIX, STACK_PREFIX))


class Part(NamedTuple):
    path: str  # the module's name in transformers, without `model.`
    block: Block


@dataclass(frozen=True)
class Vision:
    token_id: int  # the placeholder, whose embedding an image's features replace
    merge: int  # a token is made of merge x merge patches
    patch_values: int  # the numbers in a patch
    width: int  # of the tower
    pooled_width: int  # of the projector's input
    hidden_size: int  # the decoder's
    embed: Part  # [rows, patches, patch_values] -> [rows, patches, width]
    layers: Part  # one of them
    depth: int
    pool: Part  # -> [rows, tokens, pooled_width]
    projector: Part  # -> [rows, tokens, hidden_size]
    both_ways: Literal["all", "sliding"] | None = None  # the layers in which a tile's tokens see each other
    longest_tile: int = 2**31  # in tokens, where the family limits it. Attention looks no further
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow time, height and width
    pad_id: int | None = None  # what the decoder's input blocks look up in place of the placeholder
    renamed: tuple[tuple[str, str], ...] = ()  # parts of the tensors' names, each with an older spelling
    trained: Literal["none", "projector", "all"] = "none"  # `model.train_vision`

    @property
    def frozen_stages(self) -> tuple[str, ...]:
        return STAGES[: ("all", "projector", "none").index(self.trained)]

    @property
    def trained_stages(self) -> tuple[str, ...]:
        return STAGES[len(self.frozen_stages) :]

    @property
    def input_size(self) -> int:
        """The numbers that a batch holds for each image token: what the frozen stages make of it."""
        sizes = (self.merge**2 * self.patch_values, self.pooled_width, self.hidden_size)
        return sizes[len(self.frozen_stages)]

    def attends_both_ways(self, window: int | None) -> bool:
        """Whether a tile's tokens see each other in a layer of the decoder that has this window."""
        return self.both_ways == "all" or (self.both_ways == "sliding" and window is not None)

    def parts(
        self, stages: Sequence[str], lora: LoraSpec | None = None, dtype: str = "float32"
    ) -> Iterator[tuple[Part, Block]]:
        """The stages' parts in order, each with its built block."""
        lora = lora and replace(lora, targets=lora.vision_targets, token_ids=())
        tower = [(self.embed, self.patch_values), (self.layers, self.width), (self.pool, self.width)]
        widths = {TOWER: tower, PROJECTOR: [(self.projector, self.pooled_width)]}
        for part, width in (one for stage in stages for one in widths[stage]):
            path = "" if part is self.layers else f"{part.path}."
            yield part, built(part.block, width, lora, dtype, path)

    def blocks(self, kind: type[B], stages: Sequence[str] = ()) -> list[B]:
        """The built blocks of this class in these stages, or else in the trained ones."""
        every = (one for _, block in self.parts(stages or self.trained_stages) for one in block.walk())
        return [one for one in every if isinstance(one, kind)]

    def weights(self, stages: Sequence[str], lora: LoraSpec | None = None) -> dict[str, WeightInfo]:
        """The stages' pretrained weights, and with `lora` the adapter's too. None is ever quantized."""
        found = {}
        for part, block in self.parts(stages, lora):
            for name, info in block.site.weights.items():
                if part is self.layers:
                    tensors = tuple(f"model.{part.path}.{number}.{name}" for number in range(self.depth))
                    stacked = replace(info, shape=(self.depth, *info.shape), axes=("layer", *info.axes))
                    found[STACK_PREFIX + name] = replace(stacked, tensors=tensors, is_exact=True)
                else:
                    found[PREFIX + name] = replace(info, tensors=(f"model.{name}",))
        return found

    def flops(self, stages: Sequence[str], lora: LoraSpec | None = None, tile: float = USUAL_TILE) -> float:
        """Forward and backward FLOPs for one token of a tile of this many, without recomputation."""
        patches = self.merge**2
        return sum(
            block.flops(tile * patches)
            * (1 if part is self.projector else patches * (self.depth if part is self.layers else 1))
            for part, block in self.parts(stages, lora)
        )

    def current_name(self, tensor: str) -> str:
        """A stored tensor's name as `weights` has it."""
        for current, older in self.renamed:
            tensor = tensor.replace(older, current)
        return f"model.{tensor.removeprefix('model.')}"

    def run(
        self,
        stages: Sequence[str],
        weights: Weights,
        x: Array,
        places: Array,
        outer: Context,
        lora: LoraSpec | None = None,
    ) -> Array:
        """The first stage's input x [rows, tokens, size] -> the last one's output, in x's type.

        `places` [rows, tokens, 5] is the collator's `image_places`. `outer` gives the mesh and the dropout.
        """
        tiles, mesh = places[..., 0], outer.attention.mesh
        by_token = Context(outer.attention, jnp.zeros_like(tiles), tiles, outer.dropout_keys)
        by_patch = self._patch_context(by_token, places)

        def apply(block: Block, context: Context, x: Array, own: Weights) -> Array:
            used = {
                name: gathered(own[name].astype(block.site.variables[name].dtype), info.axes, mesh)
                for name, info in block.site.weights.items()
            }
            return by_rows(block.apply(used, x, context), mesh)

        def layer(block: Block, x: Array, turn: tuple[Weights, Array]) -> tuple[Array, None]:
            own, number = turn
            keys = by_patch.dropout_keys
            keys = None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)
            return apply(block, replace(by_patch, dropout_keys=keys), x, own), None

        x = x.reshape(len(x), -1, self.patch_values) if TOWER in stages else x
        for part, block in self.parts(stages, lora, x.dtype.name):
            prefix = STACK_PREFIX if part is self.layers else PREFIX
            own = {name: weights[prefix + name] for name in block.site.weights}
            if part is self.layers:
                numbers = 2**16 + np.arange(self.depth)  # past the decoder's, whose dropout they would repeat
                x, _ = jax.lax.scan(jax.checkpoint(partial(layer, block)), x, (own, numbers))
            else:
                x = apply(block, by_token if part is self.projector else by_patch, x, own)
        return x

    def _patch_context(self, by_token: Context, places: Array) -> Context:
        within = np.zeros((self.merge**2, 4), np.int32)
        within[:, :2] = np.stack(np.divmod(np.arange(self.merge**2), self.merge), axis=-1)
        patches = (places[:, :, None, 1:] * self.merge + within).reshape(len(places), -1, 4)
        tiles = by_token.segments.repeat(self.merge**2, axis=1)
        spans = Spans(tiles, min(self.longest_tile, places.shape[1]) * self.merge**2)
        return replace(
            by_token, positions=jnp.zeros_like(tiles), segments=tiles, patches=patches, spans=spans
        )
