"""The one decoder: an embedding, a scan over the stacked layers, a norm and a head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kithara_lite.config.schema import ModelConfig
from kithara_lite.errors import UserError
from kithara_lite.models import layout
from kithara_lite.models.layers import LayerContext, abstract_layer, rms_norm
from kithara_lite.models.network import Batch, Weights
from kithara_lite.models.precision import compute_dtype, resolve_precision
from kithara_lite.models.remat import NARROW, rematerialised, unrolls
from kithara_lite.models.spec import LoraSpec, ModelSpec
from kithara_lite.ops.attention import Attention
from kithara_lite.ops.embedding import look_up
from kithara_lite.ops.loss import Head
from kithara_lite.ops.quantization import Quantized, dequantize, quantize
from kithara_lite.ops.rope import rope_table
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import abstract_array, by_rows, gathered

# For v5e and v6e, which have 128 MiB of vector memory. The compiler keeps whole arrays in the rest.
SCRATCH_KIB = {"TPU v5 lite": 32768, "TPU v6 lite": 65536}


@dataclass(frozen=True)
class DecoderPredictions:
    head: Head
    hidden: Array
    table: Array
    batch: Batch

    def cross_entropy(self) -> Array:
        return self.head.cross_entropy(self.hidden, self.table, self.batch["targets"], self.batch["weights"])

    def log_probs(self) -> Array:
        return self.head.log_probs(self.hidden, self.table, self.batch["targets"], self.batch["weights"])

    def logits(self) -> Array:
        return self.head.logits(self.hidden, self.table)


@dataclass(frozen=True)
class Decoder:
    """Everything static about a model on a mesh. The weights are passed in."""

    spec: ModelSpec
    lora: LoraSpec | None
    mesh: Mesh
    precision: str
    attention: Attention
    quantize: str | None = None
    remat: str = "full"
    unroll: str | bool = False
    offload_activations: bool = False
    # What the data is known to be like. Both save work and change no result.
    longest_example: int | None = None
    few_trained_positions: bool = False

    @classmethod
    def from_config(
        cls, config: ModelConfig, spec: ModelSpec, lora: LoraSpec | None, mesh: Mesh
    ) -> "Decoder":
        spec.check_split(mesh.shape["tensor"])
        precision = resolve_precision(config.precision, first_device(mesh), spec.hidden_size)
        kernel = _choose_kernel(config.attention, first_device(mesh).platform, precision, spec)
        attention = Attention(mesh, kernel, spec.attention_cap, config.attention_block)
        memory = (config.quantize, config.remat, config.unroll, config.offload_activations)
        return cls(spec, lora, mesh, precision, attention, *memory)

    @property
    def dtype(self) -> np.dtype:
        return compute_dtype(self.precision)

    def abstract_weights(self) -> tuple[Weights, Weights]:
        def abstract(info: layout.WeightInfo, dtype: Any, scheme: str | None = None) -> Any:
            stored: Any = jax.ShapeDtypeStruct(info.shape, dtype)
            if scheme and info.is_layer_matrix:
                stored = jax.eval_shape(partial(quantize, scheme=scheme), stored)
            return jax.tree.map(
                lambda part: abstract_array(part.shape, info.axes, part.dtype, self.mesh), stored
            )

        base = layout.base_weights(self.spec)
        trained = layout.adapter_weights(self.spec, self.lora) if self.lora else base
        return (
            {name: abstract(info, jnp.float32) for name, info in trained.items()},
            {name: abstract(info, self.dtype, self.quantize) for name, info in base.items() if self.lora},
        )

    def predict(
        self, weights: Weights, batch: Batch, dropout_keys: Array | None = None
    ) -> DecoderPredictions:
        attend_with, window_choices = self.attention_by_window(batch["segments"])
        ropes, rope_choices = self.rope_tables(batch["positions"])

        def layer(x: Array, layer_weights: Weights, index: Array, rope: Array, window: Array) -> Array:
            keys = (
                None if dropout_keys is None else jax.vmap(jax.random.fold_in, (0, None))(dropout_keys, index)
            )
            context = LayerContext(ropes[rope if len(ropes) > 1 else 0], partial(attend_with, window), keys)
            return self.layer(layer_weights, x, context)

        unrolled = unrolls(self.unroll, self.spec, self.remat, first_device(self.mesh).platform)
        run = rematerialised(layer, self.remat, self.offload_activations, in_scan=not unrolled)
        per_layer = (self.stacked(weights), np.arange(len(self.spec.layers)), rope_choices, window_choices)
        x = (_unrolled if unrolled else _scanned)(run, self.embed(weights, batch["tokens"]), per_layer)
        return self.finish(weights, x, batch)

    def embed(self, weights: Weights, tokens: Array) -> Array:
        """[rows, seq] -> [rows, seq, hidden]."""
        x = look_up(self.table(weights, layout.EMBEDDING), tokens, self.dtype, self.mesh)
        return x * jnp.asarray(self.spec.embedding_scale, self.dtype)

    def rope_tables(self, positions: Array) -> tuple[Array, np.ndarray]:
        """A table for each distinct RoPE, and which of them each layer takes."""
        ropes = list(dict.fromkeys(kind.rope for kind in self.spec.layers))
        tables = jnp.stack([rope_table(positions, rope.frequencies, rope.amplitude) for rope in ropes])
        return tables, np.array([ropes.index(kind.rope) for kind in self.spec.layers])

    def attention_by_window(self, segments: Array) -> tuple[Callable[..., Array], np.ndarray]:
        """`attend(choice, q, k, v)`, and each layer's choice. A kernel's window is fixed when it is built."""
        windows = [self._window(kind.window, segments.shape[1]) for kind in self.spec.layers]
        distinct = list(dict.fromkeys(windows))
        kernels = [partial(self.attention, segments=segments, window=window) for window in distinct]
        choices = np.array([distinct.index(window) for window in windows])
        return lambda choice, *qkv: jax.lax.switch(choice, kernels, *qkv), choices

    def stacked(self, weights: Weights) -> Weights:
        """The weights to scan over."""
        return {name: value for name, value in weights.items() if name.startswith(layout.LAYERS)}

    def layer(self, weights: Weights, x: Array, context: LayerContext, gather: bool = True) -> Array:
        """One layer, from its slice of the stacked weights. They cross the mesh in their smallest form."""
        infos = layout.base_weights(self.spec)
        infos |= layout.adapter_weights(self.spec, self.lora) if self.lora else {}

        def collect(name: str, part: Array) -> Array:
            return gathered(part, infos[name].axes[1:], self.mesh) if gather else part

        def for_use(name: str, stored: Any) -> Array:
            if isinstance(stored, Quantized):
                return dequantize(jax.tree.map(partial(collect, name), stored), self.dtype)
            return collect(name, _narrowed(stored, self.dtype) if infos[name].is_layer_matrix else stored)

        late = {f"{layout.LAYERS}{linear}.weight": linear for linear in self._gathered_twice() if gather}
        ready = {name: stored if name in late else for_use(name, stored) for name, stored in weights.items()}
        context = replace(
            context,
            on_cpu=first_device(self.mesh).platform == "cpu",
            late_gathers={linear: partial(collect, name) for name, linear in late.items()},
        )
        layer = abstract_layer(self.spec, self.lora, self.dtype.name)
        return by_rows(layer.apply(ready, x, context), self.mesh)

    def finish(self, weights: Weights, x: Array, batch: Batch) -> DecoderPredictions:
        """From the last layer's output."""
        trains_head = not self.lora or bool(self.lora.token_ids)
        head = Head(self.mesh, self.dtype, self.spec.logit_cap, trains_head, self.few_trained_positions)
        hidden = rms_norm(x, gathered(weights["norm.weight"], ("hidden",), self.mesh), self.spec)
        return DecoderPredictions(
            head, hidden, self.table(weights, layout.token_tables(self.spec)[-1]), batch
        )

    def without_adapter(self) -> "Decoder | None":
        return replace(self, lora=None) if self.lora else None

    def flops_per_token(self) -> float:
        spec = self.spec
        matrices = len(spec.layers) * sum(info.size for info in layout.projections(spec).values())
        passes = 2 if self.lora else 3  # a frozen matrix needs no gradient of its own
        length = self.longest_example or spec.max_positions
        keys_seen = sum(min(kind.window or length, length / 2) for kind in spec.layers)
        attention = 3 * 2 * spec.heads * spec.head_size * keys_seen
        return 2 * (passes * (matrices + spec.vocab_size * spec.hidden_size) + attention)

    def compiler_options(self) -> dict[str, Any]:
        """A wide model's products are cut into tiles that fit the scratch memory, and each tile computes the
        activation again. More scratch means fewer tiles, and twice the compile time."""
        kib = SCRATCH_KIB.get(first_device(self.mesh).device_kind)
        return {"xla_tpu_scoped_vmem_limit_kib": kib} if kib and self.spec.hidden_size > NARROW else {}

    def describe(self) -> dict[str, str]:
        frozen = f", frozen matrices in {self.quantize}" if self.quantize else ""
        return {"Precision": self.precision + frozen, "Attention": self.attention.kernel, "Remat": self.remat}

    def table(self, weights: Weights, name: str) -> Array:
        """The embedding or the head, with any trained rows in place."""
        table = weights[f"{name}.weight"]
        if self.lora and self.lora.token_ids:
            return table.astype(jnp.float32).at[np.array(self.lora.token_ids)].set(weights[f"{name}.rows"])
        return table

    def _gathered_twice(self) -> tuple[str, ...]:
        """A LoRA run peaks in the MLP's gradient, with all three of its matrices gathered. When memory is
        what counts, a wide model drops one after its product, and fetches it again on the way back."""
        is_tight = self.remat == "full" and self.spec.hidden_size > NARROW and self.mesh.shape["fsdp"] > 1
        return ("mlp.gate_proj",) if is_tight and self.lora and not self.quantize else ()

    def _window(self, window: int | None, row_length: int) -> int | None:
        """No token sees past its own example, so the longest example is a window too."""
        tightest = min(window or row_length, self.longest_example or row_length)
        return tightest if tightest < row_length else None


def _narrowed(matrix: Array, dtype: np.dtype) -> Array:
    """Given a plain cast, XLA casts the whole stack before the scan, and holds that copy throughout."""
    if matrix.dtype == jnp.float32 and dtype == jnp.bfloat16:
        matrix = jax.lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7)
    return matrix.astype(dtype)


def _scanned(layer: Callable[..., Array], x: Array, per_layer: tuple) -> Array:
    return jax.lax.scan(lambda x, one: (layer(x, *one), None), x, per_layer)[0]


def _unrolled(layer: Callable[..., Array], x: Array, per_layer: tuple) -> Array:
    stacks, structure = jax.tree.flatten(per_layer)
    traced_once = jax.jit(layer)
    for one in zip(*(jnp.unstack(jnp.asarray(stack)) for stack in stacks), strict=True):
        x = traced_once(x, *jax.tree.unflatten(structure, one))
    return x


def _choose_kernel(asked: str, platform: str, precision: str, spec: ModelSpec) -> str:
    cudnn_applies = platform == "gpu" and precision != "float32" and spec.attention_cap is None
    if asked == "cudnn" and not cudnn_applies:
        raise UserError(
            "model.attention: cudnn needs a GPU, mixed precision and a model without a soft cap. Use auto."
        )
    if asked != "auto":
        return asked
    return "splash" if platform == "tpu" else "cudnn" if cudnn_applies else "xla"
