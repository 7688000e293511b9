import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from kithara_lite.ops.quantization import NF4_LEVELS, dequantize, quantize


def test_the_nf4_levels_are_quantiles_of_a_normal_distribution():
    edge = 1 - (1 / 30 + 1 / 32) / 2
    levels = np.concatenate([-norm.ppf(np.linspace(edge, 0.5, 8)), norm.ppf(np.linspace(0.5, edge, 9))[1:]])
    np.testing.assert_allclose(NF4_LEVELS, levels / levels.max(), atol=1e-6)


@pytest.mark.parametrize("rows", [128, 48])
@pytest.mark.parametrize(
    ("scheme", "levels"), [("int8", np.arange(-127, 128)), ("nf4", np.array(NF4_LEVELS))]
)
def test_each_value_takes_the_nearest_level_of_its_block(scheme, levels, rows):
    matrix = np.random.default_rng(0).standard_t(4, size=(2, rows, 6)).astype(np.float32)
    matrix[0, :, 0] = 0
    stored = jax.jit(quantize, static_argnums=1)(matrix, scheme)
    scales = np.repeat(np.asarray(stored.scales, np.float32), rows // stored.scales.shape[1], axis=1)
    nearest = np.abs(matrix[..., None] - scales[..., None] * levels).min(-1)
    error = np.abs(jax.jit(dequantize, static_argnums=1)(stored, jnp.float32) - matrix)
    np.testing.assert_allclose(error, nearest, atol=1e-5)
    assert np.linalg.norm(error) / np.linalg.norm(matrix) < {"int8": 0.01, "nf4": 0.13}[scheme]
    assert stored.values.nbytes == matrix.size * {"int8": 1, "nf4": 0.5}[scheme]
