import math

import jax
import numpy as np
import pytest

from kithara_lite.config.schema import MeshConfig
from kithara_lite.errors import UserError
from kithara_lite.parallel.mesh import AXES, build_mesh, mesh_shape
from kithara_lite.parallel.sharding import RULES, by_rows, constrained, partition


def test_any_weight_is_split_evenly_and_by_fsdp_wherever_it_can_be():
    random = np.random.default_rng(0)
    for _ in range(500):
        mesh = {axis: int(random.choice([1, 2, 3, 4, 8])) for axis in AXES}
        shape = random.integers(1, 50, random.integers(1, 4)).tolist()
        axes = [[*RULES, "layer", None][index] for index in random.integers(len(RULES) + 2, size=len(shape))]
        placed = partition(shape, axes, mesh)
        used = [axis for names in placed for axis in names]
        assert len(used) == len(set(used))
        left = [
            size / math.prod(mesh[axis] for axis in names) for size, names in zip(shape, placed, strict=True)
        ]
        assert all(size.is_integer() for size in left)
        if mesh["fsdp"] > 1 and "fsdp" not in used:
            assert all(size % mesh["fsdp"] or axis == "layer" for size, axis in zip(left, axes, strict=True))


def test_the_data_axis_crosses_slices():
    shape = mesh_shape(MeshConfig(tensor=2), 32, slices=2)
    assert shape == {"data": 2, "fsdp": 8, "expert": 1, "context": 1, "tensor": 2}
    with pytest.raises(UserError, match="multiple of 2"):
        mesh_shape(MeshConfig(data=3), 24, slices=2)


@pytest.mark.parametrize("sizes", [{"tensor": 3}, {"fsdp": 4}, {"context": 3}, {"data": 16}])
def test_a_mesh_that_does_not_fit_is_refused(sizes):
    with pytest.raises(UserError, match="must multiply to 8"):
        mesh_shape(MeshConfig(**sizes), 8)


@pytest.mark.parametrize(("size", "axis", "shard"), [(8, "mlp", 4), (8, "hidden", 8), (7, "heads", 7)])
def test_an_activation_is_split_by_its_logical_axes_where_they_divide(size, axis, shard):
    mesh = build_mesh(MeshConfig(fsdp=4, tensor=2))
    split = jax.jit(lambda x: constrained(by_rows(x, mesh), ("rows", None, axis), mesh))
    assert split(np.zeros((4, 3, size))).addressable_shards[0].data.shape == (1, 3, shard)
