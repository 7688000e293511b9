"""`mesh: auto`: the one choice of mesh, micro-batches and recomputation, for `plan`, `launch` and `train`.

It follows from sizes alone, so every host makes the same one, and so does a resumed run.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kithara_lite.models.blocks.attention import SelfAttention
from kithara_lite.models.blocks.experts import Experts
from kithara_lite.planning.hardware import Hardware
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import AUTO_SHARE, estimate, with_remat_chosen
from kithara_lite.planning.timing import step_time

# If the compiler needs more than was estimated, a run can only recompute more. So a layout that trades
# memory for time must be within this share of the memory when it recomputes all that it may.
_SAFE_SHARE = 0.85
_MOST_POSITIONS = 32768  # on a device at once; more save no time
_LEAST_SPLIT = 2048  # positions a device, below which a row that fits is not worth splitting
_LEAST_GAIN = 0.02  # for less, the plain layout is kept, which leaves the most memory


def choose_layout(job: Job, hardware: Hardware) -> Job:
    """The job in the least modelled time that fits on this hardware. `remat: auto` stays, for
    `with_remat_chosen`. If nothing fits, it is the plain layout: FSDP, with one row a device."""
    plain, capacity = replace(job, rows=job.rows or job.rows_per_micro_batch), hardware.chip.hbm_bytes
    is_tight = estimate(plain).peak > capacity * AUTO_SHARE[job.platform]
    timed = [] if is_tight else [(_seconds(plain, hardware) * (1 - _LEAST_GAIN), plain)]
    for placed in _meshes(plain, is_tight):
        for layout in _micro_batches(placed):
            if estimate(layout).peak > capacity * min(_SAFE_SHARE, AUTO_SHARE[job.platform]):
                break
            timed.append((_seconds(layout, hardware), layout))
    if timed:
        return min(timed, key=lambda pair: pair[0])[1]
    return next((one for one in _meshes(plain, True) if estimate(one).peak <= capacity), plain)


def describe_layout(job: Job) -> str:
    return (
        f"{describe_mesh(job.mesh)}; {job.micro_batches} micro-batch(es) of {job.rows_per_device} row(s) a "
        f"device; remat {job.remat}"
    )


def describe_mesh(mesh: Mapping[str, int]) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1) or "one device"


def _seconds(job: Job, hardware: Hardware) -> float:
    return step_time(with_remat_chosen(job, hardware.chip.hbm_bytes), hardware).seconds


def _meshes(job: Job, is_tight: bool) -> Iterator[Job]:
    """The job's own first. Only the data axis crosses slices."""
    if not job.chooses_mesh:
        yield job
        return
    devices = job.devices // job.slices
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    heads = min((block.heads for block in job.spec.blocks(SelfAttention)), default=1)
    # A row is split where it doesn't fit whole, or where devices would otherwise stand idle.
    has_idle = (job.rows or job.devices) < job.devices
    most = heads if is_tight else min(heads, job.row_length // _LEAST_SPLIT) if has_idle else 1
    experts = math.gcd(*(block.count for block in job.spec.blocks(Experts))) or 1
    if job.platform == "gpu":  # the exchange of tokens is a loop of unknown length, which waits for the host
        experts = 1
    for context, copies, owners in itertools.product(divisors, divisors, divisors):
        fsdp, left = divmod(devices, context * copies * owners)
        if context <= max(most, 1) and not left and experts % owners == 0:
            sizes = {"data": copies * job.slices, "fsdp": fsdp, "expert": owners, "context": context}
            yield replace(job, mesh={**job.mesh, **sizes})


def _micro_batches(job: Job) -> Iterator[Job]:
    """From the smallest up, and only those sizes that make fewer of them."""
    yield job
    if job.chooses_micro_batch:
        for size in sorted({math.ceil(job.micro_batches / n) for n in range(1, job.micro_batches + 1)})[1:]:
            if size * job.positions_per_device <= _MOST_POSITIONS:
                yield replace(job, rows_per_device=size)
