import jax
import numpy as np
import pytest

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops.embedding import goes_by_columns, look_up
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import weight_sharding


@pytest.mark.parametrize(
    ("sizes", "length"),
    [({}, 2), ({}, 32), ({"data": 2, "tensor": 2}, 32), ({"context": 2, "tensor": 2}, 33)],
)
def test_vectors_and_gradients_are_numpys_on_either_path(sizes, length):
    random, mesh = np.random.default_rng(0), build_mesh(MeshConfig(**sizes))
    table, tokens = random.normal(size=(24, 16)).astype(np.float32), random.integers(24, size=(8, length))
    d_vectors = random.normal(size=(8, length, 16)).astype(np.float32)
    assert goes_by_columns(tokens.size, table.shape, mesh.shape) == (length > 2)

    @jax.jit
    def run(table):
        vectors, backward = jax.vjp(lambda table: look_up(table, tokens, np.float32, mesh), table)
        return vectors, *backward(d_vectors)

    vectors, d_table = run(jax.device_put(table, weight_sharding(table.shape, ("vocab", "hidden"), mesh)))
    expected = np.zeros_like(table)
    np.add.at(expected, tokens, d_vectors)
    np.testing.assert_array_equal(vectors, table[tokens])
    np.testing.assert_allclose(d_table, expected, atol=1e-5)
