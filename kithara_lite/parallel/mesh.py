"""The device mesh. Its axes: data parallel, FSDP, expert parallel, context parallel, tensor parallel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from kithara_lite.config.schema import MeshConfig
from kithara_lite.errors import UserError

AXES = ("data", "fsdp", "expert", "context", "tensor")


def mesh_shape(config: MeshConfig, device_count: int, slices: int = 1) -> dict[str, int]:
    """The size of each axis, with -1 filled in. Several slices are joined along the data axis."""
    sizes = {axis: getattr(config, axis) for axis in AXES}
    if sizes["data"] == 1:
        sizes["data"] = slices
    given = math.prod(size for size in sizes.values() if size != -1)
    shape = {axis: device_count // given if size == -1 else size for axis, size in sizes.items()}
    if math.prod(shape.values()) != device_count:
        asked = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
        raise UserError(
            f"mesh: {asked} doesn't fit {device_count} device(s). The sizes must multiply to "
            f"{device_count}; an axis of -1 takes the devices that are left."
        )
    if shape["data"] % slices:
        raise UserError(
            f"mesh.data is {shape['data']}, and there are {slices} slices. Make it a multiple of {slices}, "
            "so that only the data axis crosses the slow network between them."
        )
    return shape


def build_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = list(devices or jax.devices())
    on_tpu = devices[0].platform == "tpu"
    slice_ids = sorted({getattr(device, "slice_index", 0) for device in devices}) if on_tpu else [0]
    data, *rest = mesh_shape(config, len(devices), len(slice_ids)).values()
    if len(slice_ids) > 1:
        within, across = (data // len(slice_ids), *rest), (len(slice_ids), *[1] * len(rest))
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    elif on_tpu:
        grid = mesh_utils.create_device_mesh((data, *rest), devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices).reshape(data, *rest)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def first_device(mesh: Mesh) -> Any:
    """A device to ask for the platform and kind. JAX's default backend won't do: in `plan` it is the CPU."""
    return mesh.devices.flat[0]
