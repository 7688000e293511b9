"""How many updates go in one dispatch."""

from kithara_lite.models.network import Network
from kithara_lite.parallel.mesh import first_device
from kithara_lite.planning.hardware import chip_for_device_kind
from kithara_lite.training.batch_shape import BatchShape

# Long enough to hide the host link, and short enough that logs and signals are prompt.
DISPATCH_SECONDS = 0.5
MOST_STEPS = 32
HOST_FLOPS = 1e11
ACCELERATOR_FLOPS = 1e14


def steps_per_dispatch(setting: int | str, network: Network, shape: BatchShape) -> int:
    """`auto` is worked out from sizes and never timed, so that a resumed run gets the same program."""
    if isinstance(setting, int):
        return setting
    device = first_device(shape.mesh)
    chip = chip_for_device_kind(device.device_kind)
    rate = (
        HOST_FLOPS
        if device.platform == "cpu"
        else shape.mesh.size * (chip.flops / 2 if chip else ACCELERATOR_FLOPS)
    )
    tokens = shape.micro_batches * shape.rows_per_micro_batch * shape.row_length
    seconds = network.flops_per_token() * tokens / rate
    return max(1, min(MOST_STEPS, int(DISPATCH_SECONDS / seconds)))
