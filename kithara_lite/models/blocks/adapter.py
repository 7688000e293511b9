"""LoRA: the one block that holds an adapter's factors, and applies, initialises and merges them."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.blocks.base import Block, Context, LoraSpec, scaled
from kithara_lite.models.network import Weights
from kithara_lite.parallel.sharding import Axes


class Adapter(Block):
    """The low-rank update `scale * B @ A` of a matrix [outputs, inputs], or of one such for each expert.

    A is [rank, inputs] and B is [outputs, rank], after any experts' axis. Only `merge` forms their product.
    """

    lora: LoraSpec
    outputs: int
    axes: tuple[str | None, str | None] = (None, None)  # the matrix's
    experts: int | None = None

    def build(self, width: int) -> None:
        def factor(name: str, shape: tuple[int, ...], axes: Axes) -> Any:
            if self.experts:
                shape, axes = (self.experts, *shape), ("experts", None, None)
            return self.declare(name, shape, axes, in_adapter=True)

        self.a = factor("lora_A", (self.lora.rank, width), ("rank", self.axes[1]))
        self.b = factor("lora_B", (self.outputs, self.lora.rank), (self.axes[0], "rank"))

    def add_to(self, y: Array, x: Array, product: Callable[[Array, Array], Array], context: Context) -> Array:
        """Adapt a linear layer's output y [rows, seq, outputs], given its input x and its `x @ matrix.T`."""
        if (rate := self.lora.dropout) and context.dropout_keys is not None:
            seed = zlib.crc32(self.site.path.removesuffix(".").encode())  # stored runs resume on this noise

            def keep(key: Array) -> Array:
                return jax.random.bernoulli(jax.random.fold_in(key, seed), 1 - rate, x.shape[1:])

            x = jnp.where(jax.vmap(keep)(context.dropout_keys), x / (1 - rate), 0)
        narrow = product(x, self.a.value) * self.lora.scale
        return y + product(checkpoint_name(narrow, "lora"), self.b.value)

    def grouped_factors(self, weights: Mapping[str, Array], matrix: str) -> tuple[Array, Array]:
        """A and the scaled B of one device's experts, for `grouped_matmul` to apply along with the matrix.

        B becomes [experts, rank, outputs]: with the rank last, a TPU would pad it to 128 lanes.
        """
        a, b = weights[f"{matrix}.lora_A"], weights[f"{matrix}.lora_B"]
        return a, scaled(b, self.lora.scale).swapaxes(1, 2)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        return Counter(lora=self.lora.rank)

    @staticmethod
    def merge(lora: LoraSpec, matrix: np.ndarray, own: Mapping[str, np.ndarray], transposed: bool) -> None:
        """Add the update to one layer's matrix, in place. `own` has its adapter's weights, as `build` names
        them. A `transposed` matrix is [..., inputs, outputs]."""
        update = (lora.scale * own["lora_B"]) @ own["lora_A"]
        matrix += update.swapaxes(-1, -2) if transposed else update


def initial_factors(abstract: Weights, seed: int) -> Weights:
    """As PEFT starts them: A uniform within 1 / sqrt(inputs), and B zero, so that the model is unchanged."""

    def initial(name: str, target: jax.ShapeDtypeStruct) -> Array:
        bound = target.shape[-1] ** -0.5 if name.endswith("lora_A") else 0.0
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = random.uniform(-bound, bound, target.shape).astype(target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__)

    return {name: initial(name, target) for name, target in abstract.items()}


def changes_nothing(adapter: Weights) -> bool:
    """Whether every B factor is zero, as in a new adapter."""
    factors = [weight for name, weight in adapter.items() if name.endswith("lora_B")]
    return not _any_set(factors).addressable_data(0).item()


@jax.jit
def _any_set(arrays: list[Array]) -> Array:
    return jnp.stack([array.any() for array in arrays]).any()
