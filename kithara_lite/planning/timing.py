"""A model of an update's time, from the blocks' own costs and the chip's published figures.

Its costs were fitted to the TPU compiler's cycle estimates for v5e and v6e, and it was never timed.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from kithara_lite.inference.layout import decoding_sizes
from kithara_lite.models.blocks.attention import SelfAttention
from kithara_lite.models.blocks.base import WeightInfo
from kithara_lite.models.blocks.basic import Linear
from kithara_lite.models.blocks.experts import Experts
from kithara_lite.models.blocks.layer import Layer
from kithara_lite.models.remat import KEPT
from kithara_lite.ops.block_tables import LONG_EXAMPLE, block_size, most_visits
from kithara_lite.ops.dispatch import SLACK
from kithara_lite.ops.grouped_matmul import tile_rows
from kithara_lite.parallel.sharding import GATHERED
from kithara_lite.planning import memory
from kithara_lite.planning.hardware import Hardware, Slice
from kithara_lite.planning.hlo import Program
from kithara_lite.planning.job import Job

# What each sort of work costs in the compiler's count, as a multiple of its least possible time.
COSTS = {
    "products": 1.0,  # at the chip's peak. The rest are passes over arrays, at its memory's speed:
    "activations": 7.0,  # a layer's working arrays
    "stacked": 2.0,  # what a scan keeps for the backward pass
    "adapter": 2.0,  # the inputs and outputs of adapted products
    "weights": 2.5,  # a micro-batch's matrices and their gradients
    "unpacking": 7.0,  # the same again, where they are quantized
    "update": 14.0,  # the trained weights
}
_KERNEL_PRODUCTS = 9 / 6  # the backward kernels each make the scores again, and one of their gradients
_OVERLAPPED_SHARE = 0.95  # of the weights' traffic, which the compiler runs beside other work
# A product at full precision takes six passes of a TPU's matrix unit, and none of a GPU's tensor cores.
_FLOAT32_COST = {"tpu": 6, "gpu": 16}
_GPU_BLOCK = 128  # of attention's scores
_BETWEEN_SLICES = 3e9  # bytes a second for each device, over the data centre's network
_COLLECTIVE_LATENCY = 5e-6


@dataclass(frozen=True)
class StepTime:
    """Seconds of one update."""

    compute: float
    attention: float
    blocking: float  # traffic that the chip waits for
    overlapped: float  # traffic that runs beside the work
    generating: float = 0.0  # its share of the round of answers that it trains on

    @property
    def waiting(self) -> float:
        return self.blocking + max(self.overlapped - self.compute - self.attention, 0)

    @property
    def seconds(self) -> float:
        return self.compute + self.attention + self.waiting + self.generating


def step_time(job: Job, hardware: Hardware) -> StepTime:
    least = least_seconds(job, hardware)
    gathers, others = (size / hardware.bandwidth for size in bytes_received(job))
    across = _ring(job.slices) * 2 * 4 * _trained(job) * job.slices / job.devices / _BETWEEN_SLICES
    hidden = gathers * _OVERLAPPED_SHARE
    compute = sum(COSTS[name] * least[name] for name in COSTS)
    return StepTime(
        compute, least["attention"], gathers - hidden + others + across, hidden, _generating(job, hardware)
    )


def product_seconds(flops: float, job: Job, hardware: Hardware) -> float:
    """For matrix products outside the step, shared among all the devices."""
    return COSTS["products"] * flops / _peak_flops(job, hardware) / job.devices


def _peak_flops(job: Job, hardware: Hardware) -> float:
    return hardware.chip.flops / (_FLOAT32_COST[hardware.platform] if job.number_bytes == 4 else 1)


def compiled_time(program: Program, hardware: Hardware, modelled: StepTime) -> StepTime:
    """With the program's own traffic, at the links' full speed. The TPU's compiler also counts cycles, and
    its kernels declare their FLOPs. A GPU's does neither, so its computing stays as modelled."""
    totals, chip = program.costs, hardware.chip
    blocking, overlapped = (
        _traffic_seconds(totals[f"{kind} bytes"], totals[kind], hardware)
        for kind in ("blocking", "overlapped")
    )
    time = replace(modelled, blocking=blocking, overlapped=overlapped)
    if not isinstance(hardware, Slice):
        return time
    compute = totals["cycles"] / hardware.chip.clock_hz + totals["product flops"] / chip.flops
    return replace(time, compute=compute, attention=totals["kernel flops"] / chip.flops)


def decoding_traffic(job: Job, rows: int) -> tuple[float, int]:
    """The bytes that a device receives for one token of each of `rows` texts, and in how many collectives.

    No weight travels. The tensor axis adds up each branch's output. The context axis splits the hidden size,
    so it adds up every product that reads a hidden state, and gathers each branch's input and output.
    """
    spec, mesh = job.spec, decoding_sizes(job.spec, job.mesh, job.number_bytes)
    tensor, context, numbers, collectives = mesh["tensor"], mesh["context"], 0.0, 0
    for layer, members in spec.stacks().values():
        linears = [one for one in layer.walk() if isinstance(one, Linear) and one.axes[0] != "hidden"]
        branches, experts = len(layer.branches), memory.experts_of(layer)
        sums = 2 * _ring(context) * sum(one.outputs for one in linears) / tensor
        sums += 2 * branches * layer.width * (_ring(tensor) / context + _ring(context))
        written = [one for one in layer.walk() if isinstance(one, Linear) and one.axes[0] == "hidden"]
        sums += _ring(context) * sum(one.outputs - layer.width for one in written)  # gates of several streams
        # A token's picks go to their experts and back, from the one device that has the token.
        parts = tensor * context
        picks = sum(2 * SLACK * one.top * layer.width * _ring(parts) / parts for one in experts)
        numbers += len(members) * (sums + picks)
        count = branches * (tensor > 1) + (len(linears) + 2 * branches) * (context > 1)
        collectives += len(members) * (count + 4 * len(experts) * (parts > 1))
    logits = 4 * spec.vocab_size * (_ring(tensor) + _ring(context) / tensor) / context
    return math.ceil(rows / mesh["data"]) * (numbers * job.number_bytes + logits), collectives


def _traffic_seconds(size: float, collectives: int, hardware: Hardware) -> float:
    return size / hardware.bandwidth + collectives * _COLLECTIVE_LATENCY


def _generating(job: Job, hardware: Hardware) -> float:
    """Every answer runs to its limit. Each token waits for the weights and for a cache that is half full, or
    for its products if they take longer, and then for the activations that travel between devices. A judge
    on the mesh, and any pass of the objective's, then read every text once."""
    if not (size := job.rollout):
        return 0.0
    (weights, cache, turns), tokens = memory.generation(job), size.longest_text - size.longest_prompt
    reading = turns * tokens * (weights + cache / 2) / hardware.chip.hbm_bandwidth
    own, prompt_tokens = _token_seconds(job, hardware), size.prompts * size.longest_prompt
    seconds = prompt_tokens * own + max(reading, size.answers * tokens * own)
    judging = sum(_token_seconds(one, hardware) for one in job.judge_jobs) * job.judge_is_reward
    seconds += size.answers * size.longest_text * (job.rollout_passes * own + judging)
    a_token = _traffic_seconds(*decoding_traffic(job, math.ceil(size.answers / turns)), hardware)
    seconds += turns * tokens * a_token + _traffic_seconds(*decoding_traffic(job, prompt_tokens), hardware)
    return seconds / size.config.iterations


def _token_seconds(job: Job, hardware: Hardware) -> float:
    """Of one token's forward products, spread over all the devices at their peak."""
    return 2 * sum(info.size for info in job.spec.weights().values()) / job.devices / hardware.chip.flops


def least_seconds(job: Job, hardware: Hardware) -> dict[str, float]:
    """Of each sort of work on one device, at the chip's published speeds. Padding costs as data does."""
    spec, tensor, kept = job.spec, job.mesh["tensor"], KEPT.get(job.remat, KEPT["matmuls"])
    tokens = job.positions_per_device * job.micro_batches
    flops = defaultdict[str, float](float)  # of a token
    numbers = defaultdict[str, float](float)  # likewise
    weights = 0.0
    for layer, members in spec.stacks(job.lora).values():
        sizes, linears = layer.kept(tensor, 1), [one for one in layer.walk() if isinstance(one, Linear)]
        forward = sum(2 * math.prod(one.weight.shape) for one in linears)
        forward += sum(2 * experts.active for experts in memory.experts_of(layer))
        again = _recomputed_flops(job, layer, kept)
        if job.lora and job.lora.dora:  # no level keeps a product from before its gains; dropout adds one
            adapted = sum(2 * math.prod(one.weight.shape) for one in linears if one.lora)
            again = max(again, adapted) + 3 * adapted * bool(job.lora.dropout)
        flops["products"] += len(members) * (layer.flops(0) + again + job.passes_beside * forward)
        passes = 1 + (again / forward + job.passes_beside) / 3  # a forward pass is a third of the whole
        numbers["activations"] += len(members) * passes * sizes["working"]
        numbers["adapter"] += (
            len(members) * passes * sum(sum(one.weight.shape) for one in linears if one.lora)
        )
        for experts in memory.experts_of(layer):
            flops["products"] += len(members) * passes * experts.flops(0) * _tile_waste(job, experts)
            ends = sum(sum(experts.sizes[name]) for name in experts.adapted)
            numbers["adapter"] += len(members) * passes * experts.top * ends / tensor
            if memory.owners(job, experts.count) > 1:
                numbers["activations"] += (
                    len(members) * passes * (SLACK - 1) * experts.kept(tensor, 1)["working"]
                )
        numbers["stacked"] += 0 if job.is_unrolled else len(members) * sum(sizes[name] for name in kept)
        weights += len(members) * memory.gathered_bytes(job, layer) * job.micro_batches
        kernels = _KERNEL_PRODUCTS + (("attention" not in kept) + job.passes_beside) / 3
        for number in members:
            keys = _keys_visited(job, layer, spec.layers[number].window, hardware)
            flops["attention"] += kernels * (layer.flops(keys) - layer.flops(0))
    flops["products"] += sum(block.flops(0) for block in spec.input_blocks(job.lora))
    flops["products"] *= job.distinct_share
    if vision := spec.vision:  # a trained tower's layers are always recomputed
        own = vision.flops(vision.trained_stages, job.lora) * (4 + job.passes_beside) / 3
        flops["products"] += own * job.image_tokens / job.row_length
    logits = spec.vocab_size * job.head_share
    flops["products"] += (
        2 * (2 + job.trains_tables + job.head_passes + job.passes_beside) * logits * spec.hidden_size
    )

    rate = _peak_flops(job, hardware) * tensor
    token_bytes = tokens * job.distinct_share * job.number_bytes
    moved = {name: count * token_bytes for name, count in numbers.items()} | {
        "weights": weights * (1 if job.lora else 2),
        "unpacking": weights if job.quantize else 0,
        "update": 4 * memory.numbers_held(job, spec.weights(job.lora).values()),
    }
    for info in job.muon_stacks:  # five Newton-Schulz steps of three products, once an update
        short, long = sorted(info.shape[-2:])
        flops["products"] += (
            memory.muon_share(job, info) * 10 * short**2 * (2 * long + short) * tensor / tokens
        )
    return {name: count * tokens / rate for name, count in flops.items()} | {
        name: size / hardware.chip.hbm_bandwidth for name, size in moved.items()
    }


def _keys_visited(job: Job, layer: Layer, window: int | None, hardware: Hardware) -> float:
    """For each position, by a kernel that takes whole blocks and skips those between examples."""
    sizes = [block.head_size for block in layer.blocks if isinstance(block, SelfAttention)]
    length, typical = job.row_length, job.typical_example or job.seq_len
    window = min(window or length, job.longest_example or job.seq_len)
    reach = window if typical >= LONG_EXAMPLE else 0
    block = _GPU_BLOCK
    if isinstance(hardware, Slice):
        block = block_size(
            length, max(sizes, default=0), job.number_bytes, reach, hardware.chip.device_kinds[0]
        )
    return min(most_visits(length, block, window) * block**2 / length, block + typical / 2)


def _tile_waste(job: Job, experts: Experts) -> float:
    """Each expert's rows end inside a tile, which is computed whole. As a share of its rows."""
    rows = job.positions_per_device * experts.top / job.mesh["tensor"]
    held = experts.count // memory.owners(job, experts.count)
    return tile_rows(int(rows), held) * held / rows


def _recomputed_flops(job: Job, layer: Layer, kept: tuple[str, ...]) -> float:
    """Of a token: the products whose results the backward pass needs, and which were not kept."""
    sizes = layer.kept(1, 1)
    widening = layer.width * sum(sizes[name] for name in ("qkv", "gate", "up") if name not in kept)
    needed = [] if "residual" in kept else layer.blocks[: sizes["residual"] // layer.width]
    for experts in memory.experts_of(layer):
        if "up" in kept and memory.owners(job, experts.count) > 1:  # an exchange keeps nothing
            widening += layer.width * experts.kept(1, 1)["up"]
    linears = [one for block in needed for one in block.walk() if isinstance(one, Linear)]
    return 2 * (widening + sum(math.prod(one.weight.shape) for one in linears if one.axes[0] == "hidden"))


def bytes_received(job: Job) -> tuple[float, float]:
    """By one device in an update, within its slice: for the layers' weights, and for all else."""
    spec, mesh, tensor = job.spec, job.mesh, job.mesh["tensor"]
    sharers, tokens = math.prod(mesh[axis] for axis in GATHERED), job.positions_per_device

    def received(info: WeightInfo) -> float:
        among = sharers // mesh["expert"] if "experts" in info.axes else sharers
        return memory.size_in_use(job, info) * _ring(among)

    matrices = [info for info in spec.weights().values() if info.is_layer_matrix]
    stored = sum(received(info) * memory.frozen_bytes(job, info) for info in matrices)
    trained = sum(map(received, spec.weights(job.lora).values())) * job.number_bytes if job.lora else stored
    # Weights come for the forward pass and again for the backward pass, and their gradients go back.
    gathers = (2 + job.passes_beside) * stored + (3 if job.lora else 1) * trained

    # Every sharer's hidden states visit the embedding and the head, and their gradients return in float32.
    visits = 2 * (1 + job.trains_tables) + job.head_share * (6 + 2 * (job.pairs + job.passes_beside))
    others = tokens * spec.hidden_size * (sharers - 1) * visits
    looked_up = sum(block.lookups * block.table_shape[1] for block in spec.input_blocks())
    others += tokens * looked_up * (sharers - 1) * 2 * (1 + (not job.lora) + job.reference_passes)
    passes = 2 + (job.remat in ("auto", "full")) + job.passes_beside
    for layer, members in spec.stacks(job.lora).values():
        sizes = layer.kept(tensor, 1)
        # A branch's output is added up again where the backward pass needs it and it wasn't kept.
        again = 0 if "residual" in KEPT.get(job.remat, KEPT["matmuls"]) else sizes["residual"]
        again = len(layer.branches) * layer.width if job.lora and job.lora.dora else again
        summed = 2 * _ring(tensor) * ((2 + job.passes_beside) * len(layer.branches) * layer.width + again)
        traded = passes * _ring(mesh["context"]) * (sizes["qkv"] + sizes["attention"])
        others += len(members) * tokens * job.number_bytes * (summed + traded)
        for experts in memory.experts_of(layer):
            # Picks go out and back, out again to be recomputed, and so do their gradients. On a torus they
            # cross more links the more devices there are.
            devices, trips = memory.owners(job, experts.count), 5 + 2 * job.passes_beside
            sent = (
                SLACK * experts.top * layer.width / tensor * _ring(devices) * max(math.sqrt(devices) / 2, 1)
            )
            others += len(members) * trips * tokens * job.number_bytes * sent
    # Once an update. Gradients that were added up over micro-batches are in float32.
    gradients = (4 if job.accumulates else job.number_bytes) * _trained(job) / sharers / tensor
    replicas = 2 * _ring(mesh["data"] // job.slices) * gradients
    # Muon's gradients and momenta go out and back in float32, along each of a matrix's two sides.
    for_muon = sum(16 * memory.muon_share(job, one) * math.prod(one.shape[-2:]) for one in job.muon_stacks)
    once = replicas + for_muon * (_ring(sharers) + _ring(tensor))
    return job.micro_batches * gathers, job.micro_batches * others + once


def _trained(job: Job) -> int:
    return sum(info.size for info in job.spec.weights(job.lora).values())


def _ring(devices: int) -> float:
    """The share of an array that each of these devices must be sent."""
    return (devices - 1) / devices
