"""Mixture of experts: a router picks a few gated MLPs for each token. Weights have transformers 5's names."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from kithara_lite.models.blocks.adapter import Adapter
from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.models.blocks.basic import ACTIVATIONS, GatedMlp, Linear
from kithara_lite.ops.dispatch import Routing, through_experts
from kithara_lite.ops.grouped_matmul import Kernel, grouped_matmul
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import expert_owners, whole_tokens

# Each router's outputs for the load balancing loss, [rows, experts]: its picks and its summed probabilities.
PICKS, PROBABILITIES = "router_picks", "router_probabilities"
MATRICES = ("gate_up_proj", "down_proj")


class Router(Block):
    """Top-k routing: x [rows, seq, width] -> each token's experts and routing weights. Padding gets none.

    Its projection is float32, takes no adapter and is never quantized.
    """

    count: int
    top: int
    normalised: bool = True  # a token's weights add up to 1
    has_bias: bool = False

    def build(self, width: int) -> None:
        self.weight = self.declare("weight", (self.count, width), (None, "hidden"), "float32", is_exact=True)
        self.bias = self.declare("bias", (self.count,), (None,), "float32") if self.has_bias else None

    def call(self, x: Array, context: Context) -> Routing:
        scores = jnp.einsum("...i,oi->...o", x.astype(jnp.float32), self.weight.value, precision="highest")
        if self.bias is not None:
            scores += self.bias.value
        is_real = context.is_real[..., None]
        probabilities = jax.nn.softmax(scores)
        # Saved whenever remat saves anything. Recomputed, a near tie could route a token differently, and
        # the saved activations would then belong to other rows.
        chosen = checkpoint_name(jax.lax.top_k(jax.lax.stop_gradient(scores), self.top)[1], "lora")
        picked = chosen[..., None] == jnp.arange(self.count)
        weights = jnp.where(picked, probabilities[..., None, :], 0).sum(-1)
        for name, values in ((PICKS, picked.any(-2).astype(jnp.float32)), (PROBABILITIES, probabilities)):
            context.outputs[name] = jnp.where(is_real, values * context.copies[..., None], 0).sum(1)
        weights = weights / weights.sum(-1, keepdims=True) if self.normalised else weights
        return Routing(jnp.where(is_real, chosen, self.count), weights)

    def flops(self, keys: float) -> float:
        return 2 * (2 if self.site.lora else 3) * self.count * self.weight.shape[1]

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        return Counter(lora=2 * self.top, working=4 * self.count)


class Experts(Block):
    """The routed experts: (x, routing) -> an array like x. ops/dispatch.py does the expert parallelism."""

    count: int
    top: int
    size: int
    activation: str = "silu"
    has_bias: bool = False
    transposed: bool = False  # matrices are [experts, inputs, outputs]
    interleaved: bool = False  # gate and up alternate. Otherwise the gate comes first
    clamp: tuple[float, float] | None = None  # gpt-oss's activation, by its sigmoid's slope and its limit

    def build(self, width: int) -> None:
        self.width, lora = width, self.site.lora
        self.sizes = dict(zip(MATRICES, [(2 * self.size, width), (width, self.size)], strict=True))
        self.targets = [f"experts.{name}" for name in MATRICES]
        self.adapted: dict[str, Adapter] = {}
        for name, (outputs, inputs) in self.sizes.items():
            shape = (self.count, inputs, outputs) if self.transposed else (self.count, outputs, inputs)
            self.declare(name, shape, ("experts", None, None), is_transposed=self.transposed)
            if self.has_bias:
                self.declare(f"{name}_bias", (self.count, outputs), ("experts", None))
            if lora and f"experts.{name}" in lora.targets:
                self.adapted[name] = self.add_part(name, Adapter(lora, outputs, experts=self.count), inputs)

    def call(self, x: Array, context: Context, routing: Routing) -> Array:
        mesh, path, variables = context.attention.mesh, self.site.path, self.site.variables.items()
        weights = {name.removeprefix(path): one.value for name, one in variables if name.startswith(path)}
        experts = partial(self._sorted_rows, Kernel.for_device(first_device(mesh), x.dtype))
        owners = expert_owners(self.count, mesh.shape, as_stored=context.weights_stay)
        parts = mesh.shape["context"]
        if context.weights_stay and parts > 1 and "context" not in owners:
            return self._through_all(weights, x, routing, mesh)
        if context.is_decode and parts > 1:  # the exchange splits positions, so rows stand in for them
            x, routing = jax.tree.map(lambda one: one.reshape(-1, parts, one.shape[-1]), (x, routing))
        y = through_experts(experts, weights, x, routing, mesh, owners)
        return y.reshape(len(context.positions), -1, self.width)

    def _through_all(self, weights: dict[str, Array], x: Array, routing: Routing, mesh: Mesh) -> Array:
        """For generating where the devices don't divide the experts, so that each has a shard of every
        matrix. Every token goes through every expert, which costs far less than gathering them."""
        picked = routing.chosen[..., None] == jnp.arange(self.count)
        routing_weights = jnp.where(picked, routing.weights[..., None], 0).sum(-2)  # [rows, seq, experts]

        def project(name: str, x: Array, inputs: str, outputs: str, bias_weights: Array) -> Array:
            def product(x: Array, subscripts: str, matrices: Array) -> Array:
                return whole_tokens(jnp.einsum(subscripts, whole_tokens(x, mesh), matrices), mesh)

            y = product(x, f"bs{inputs},{'eio' if self.transposed else 'eoi'}->bs{outputs}", weights[name])
            if name in self.adapted:
                a, b = self.adapted[name].grouped_factors(weights, name)
                y += product(product(x, f"bs{inputs},eri->bser", a), f"bser,ero->bs{outputs}", b)
            if self.has_bias:
                y += product(bias_weights, f"bse,eo->bs{outputs}", weights[f"{name}_bias"]).astype(y.dtype)
            return y

        gated = self._gated(project("gate_up_proj", x, "i", "eo", jnp.ones_like(routing_weights)))
        gated = jnp.where(picked.any(-2)[..., None], gated * routing_weights[..., None], 0)
        return project("down_proj", gated.astype(x.dtype), "ei", "o", routing_weights)

    def _sorted_rows(
        self, kernel: Kernel, weights: dict[str, Array], x: Array, routing_weights: Array, sizes: Array
    ) -> Array:
        """x [picks, width] in the order of their experts, and their routing weights [picks, 1]."""

        def project(name: str, x: Array, bias_weight: Array | float) -> Array:
            factors = self.adapted[name].grouped_factors(weights, name) if name in self.adapted else ()
            y = grouped_matmul(kernel, self.transposed, x, weights[name], sizes, factors)
            if self.has_bias:
                expert = (jnp.cumsum(sizes) <= jnp.arange(len(x))[:, None]).sum(1)
                bias = weights[f"{name}_bias"].astype(jnp.float32).at[expert].get(mode="fill", fill_value=0)
                y += (bias * bias_weight).astype(y.dtype)
            return y

        # The routing weights go in before the last product, so the backward pass never needs its result.
        gated = self._gated(checkpoint_name(project("gate_up_proj", x, 1.0), "up")) * routing_weights
        return project("down_proj", gated.astype(x.dtype), routing_weights)

    def _gated(self, both: Array) -> Array:
        # Slices, since a TPU may pad a last axis of 2 to its 128 lanes.
        alternate = (jax.lax.slice_in_dim(both, first, None, stride=2, axis=-1) for first in (0, 1))
        halves = alternate if self.interleaved else jnp.split(both, 2, -1)
        gate, up = (half.astype(jnp.float32) for half in halves)
        if self.clamp is None:
            return ACTIVATIONS[self.activation](gate) * up
        slope, limit = self.clamp
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)

    @property
    def active(self) -> int:
        """The active parameters: how many of the matrices' numbers one token uses."""
        return self.top * 3 * self.size * self.width

    def flops(self, keys: float) -> float:
        return 2 * (2 if self.site.lora else 3) * self.active

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        picks, rank = -(-self.top // tensor), self.site.lora.rank if self.site.lora else 0
        return Counter(
            lora=picks * len(self.adapted) * -(-rank // lanes) * lanes,
            up=picks * 2 * self.size,
            working=picks * (3 * self.width + 5 * self.size),
        )


class SparseMlp(Block):
    """A router and its experts in the place of an MLP, with a shared expert if the family has one."""

    router: Router
    experts: Experts
    router_name: str = "gate"
    shared: GatedMlp | None = None  # every token takes it too, behind a sigmoid
    shares_prefixes = True

    def build(self, width: int) -> None:
        self.route = self.add_part(self.router_name, self.router, width)
        self.mix = self.add_part("experts", self.experts, width)
        if self.shared:
            self.shared_expert = self.add_part("shared_expert", self.shared, width)
            gate = Linear(1, (None, "hidden"), is_exact=True)
            self.shared_gate = self.add_part("shared_expert_gate", gate, width)

    def call(self, x: Array, context: Context) -> Array:
        y = self.mix(x, context=context, routing=self.route(x, context=context))
        if self.shared:
            gate = jax.nn.sigmoid(self.shared_gate(x, context=context).astype(jnp.float32))
            y += (gate * self.shared_expert(x, context=context)).astype(x.dtype)
        return y
