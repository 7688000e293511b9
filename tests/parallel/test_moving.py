import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from kithara_lite.config.schema import MeshConfig
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import moved_like, mover


def place(mesh, *spec):
    return NamedSharding(build_mesh(MeshConfig(**mesh)), PartitionSpec(*spec))


@pytest.mark.parametrize(
    "target",
    [
        ({"data": 2, "fsdp": 1, "tensor": 4}, None, "tensor", None),
        ({"data": 2, "fsdp": 1, "context": 2, "tensor": 2}, None, "tensor", "context"),
        ({"fsdp": 1, "tensor": 8}, None, "tensor", None),
    ],
)
def test_a_stack_is_never_whole_on_a_device(target, capfd):
    values = np.random.default_rng(0).normal(size=(32, 96, 64)).astype(np.float32)
    stack = jax.device_put(values, place({"fsdp": 8}, None, None, "fsdp"))
    like = jax.ShapeDtypeStruct(values.shape, np.float16, sharding=place(*target))
    program = mover(stack.sharding.shard_shape(stack.shape), like).lower(stack).compile()
    assert program.memory_analysis().temp_size_in_bytes < values.nbytes / 3
    assert "full rematerialization" not in capfd.readouterr().err

    moved = moved_like(stack, like)
    assert moved.sharding.is_equivalent_to(like.sharding, 3)
    np.testing.assert_array_equal(moved, values.astype(np.float16))
