"""A step's memory on one device, counted from the shapes of the arrays that are alive together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kithara_lite.models import layout
from kithara_lite.models.remat import KEPT, unrolls
from kithara_lite.ops.loss import chunk_size
from kithara_lite.ops.quantization import BLOCK_ROWS
from kithara_lite.parallel.sharding import ROWS, partition
from kithara_lite.planning.job import Job

# What `auto` chooses from. `none` is left out: it also keeps gathered weights and float32 copies.
AUTO_LEVELS = ("full", "attention", "qkv", "residual", "gate", "matmuls")
# How full `auto` lets a device get. A GPU's allocator fragments, and a host has other things to hold.
_AUTO_SHARE = {"tpu": 0.92, "gpu": 0.8, "cpu": 0.5}

# How many arrays of each width a layer's backward pass has alive at once, read from compiled steps.
_LIVE_MLP, _LIVE_HIDDEN, _LIVE_QKV = 3, 6, 2


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. The peak is below the sum, as the loss is done before the layers' gradients."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    peak: int


def estimate(job: Job) -> Memory:
    """`auto` counts as `full`: see `with_remat_chosen`."""
    base = layout.base_weights(job.spec)
    trained = layout.adapter_weights(job.spec, job.lora) if job.lora else base
    trained_numbers = _numbers(job, trained.values())
    frozen = sum(_numbers(job, [info]) * _frozen_bytes(job, info) for info in base.values() if job.lora)
    stored = frozen + 4 * trained_numbers
    optimizer = job.optimizer_bytes * trained_numbers
    total = 4 * trained_numbers if job.accumulates else 0  # the sum over micro-batches
    gradients = 4 * trained_numbers
    kept, working, gathered = _kept(job), _working(job), _gathered(job)
    loss = _loss(job)
    in_layers = kept + max(loss, gradients + working + gathered) + total
    on_device = 0 if job.offload_optimizer else optimizer
    peak = stored + max(on_device + in_layers, optimizer + gradients)
    return Memory(*map(round, (stored + gathered, gradients + total, on_device, kept + working, loss, peak)))


def with_remat_chosen(job: Job, capacity: int) -> Job:
    """`auto` becomes the least recomputation that leaves a margin, or `full` if none does."""
    if job.remat != "auto":
        return job
    choices = [replace(job, remat=level) for level in AUTO_LEVELS]
    room = capacity * _AUTO_SHARE[job.platform]
    return next((choice for choice in reversed(choices) if estimate(choice).peak <= room), choices[0])


def fits(job: Job, capacity: int) -> bool:
    return estimate(job).peak <= capacity


def _numbers(job: Job, weights: Iterable[layout.WeightInfo]) -> int:
    """How many of these weights' numbers one device holds."""
    return sum(
        info.size
        // math.prod(job.mesh[axis] for axes in partition(info.shape, info.axes, job.mesh) for axis in axes)
        for info in weights
    )


def _frozen_bytes(job: Job, info: layout.WeightInfo) -> float:
    if not (job.quantize and info.is_layer_matrix):
        return job.number_bytes
    return (1 if job.quantize == "int8" else 0.5) + 2 / math.gcd(info.shape[1], BLOCK_ROWS)


def _widths(job: Job) -> tuple[float, float, float]:
    """A token's queries, its keys and values, and its MLP activations, on one device."""
    spec, tensor = job.spec, job.mesh["tensor"]
    key_heads = spec.kv_heads / math.gcd(spec.kv_heads, tensor)
    return spec.heads * spec.head_size / tensor, 2 * key_heads * spec.head_size, spec.mlp_size / tensor


def _kept(job: Job) -> float:
    """What all the layers hold from the forward pass for the backward pass."""
    spec = job.spec
    queries, keys_and_values, mlp = _widths(job)
    widths = {
        "lora": job.lora.rank * len(job.lora.targets) if job.lora else 0,
        "attention": queries,
        "qkv": queries + keys_and_values,
        "residual": spec.hidden_size * (2 if spec.post_norms else 1),
        "gate": mlp,
        "up": mlp,
    }
    token_bytes = job.rows_per_device * job.row_length * job.number_bytes
    if job.remat == "none":
        return len(spec.layers) * (token_bytes * sum(widths.values()) + 2 * _working(job) + _gathered(job))
    width = sum(widths[name] for name in KEPT[job.remat]) + (
        0 if job.offload_activations else spec.hidden_size
    )
    unrolled = unrolls(job.unroll, spec, job.remat, job.platform)
    return len(spec.layers) * token_bytes * width * (1.2 if unrolled else 1)


def _working(job: Job) -> float:
    """One layer's recomputed activations and their gradients."""
    queries, keys_and_values, mlp = _widths(job)
    width = _LIVE_MLP * mlp + _LIVE_HIDDEN * job.spec.hidden_size + _LIVE_QKV * (queries + keys_and_values)
    return job.rows_per_device * job.row_length * job.number_bytes * width


def _gathered(job: Job) -> float:
    """One layer's matrices, whole and in the type that they are used in."""
    matrices = sum(info.size for info in layout.projections(job.spec).values())
    return matrices * job.number_bytes / job.mesh["tensor"]


def _loss(job: Job) -> float:
    spec = job.spec
    axes = partition((spec.vocab_size, spec.hidden_size), ("vocab", None), job.mesh)[0]
    vocab = spec.vocab_size // math.prod(job.mesh[axis] for axis in axes)
    sharers = math.prod(job.mesh[axis] for axis in axes if axis in ROWS)
    positions = job.rows_per_device * job.row_length
    chunk = chunk_size(positions, vocab, sharers, sparse=False) * sharers
    trains_head = not job.lora or job.lora.token_ids
    table = vocab * spec.hidden_size * (job.number_bytes + 4) if trains_head else 0
    return (
        table + 4 * chunk * (vocab + spec.hidden_size) + 3 * positions * spec.hidden_size * job.number_bytes
    )
