import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kithara_lite.ops.heads import rope_table, rotate, rotate_by_product


def test_neighbouring_far_positions_stay_apart_in_bfloat16():
    positions, frequencies = np.array([[256, 257, 70_001]]), [1.0, 0.25]
    x = jnp.ones((1, 1, 3, 4), jnp.bfloat16)
    turned = rotate(x, rope_table(jnp.asarray(positions), frequencies, 1.0))
    exact = (1 + 1j) * np.exp(1j * positions[0, :, None] * frequencies)
    assert turned.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        turned[0, 0].astype(np.float32), np.hstack([exact.real, exact.imag]), atol=2**-7
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-8)])
def test_turning_by_a_product_is_a_complex_product_rounded_once(dtype, tolerance):
    random = np.random.default_rng(0)
    x, gradient = (jnp.asarray(random.normal(size=(2, 3, 5, 4)), dtype) for _ in range(2))
    positions, frequencies = random.integers(0, 99, (2, 5)), [1.0, 0.25]
    table = rope_table(jnp.asarray(positions), frequencies, 1.5)
    turned, backward = jax.vjp(lambda x: rotate_by_product(x, table, 0.5), x)

    factor = 0.75 * np.exp(1j * positions[:, None, :, None] * frequencies)
    for found, given, by in ((turned, x, factor), (backward(gradient)[0], gradient, factor.conj())):
        first, second = np.split(np.asarray(given, np.float64), 2, axis=-1)
        exact = (first + 1j * second) * by
        assert found.dtype == dtype
        np.testing.assert_allclose(
            np.asarray(found, np.float64), np.concatenate([exact.real, exact.imag], -1), tolerance, 1e-6
        )
