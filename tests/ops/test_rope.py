import jax.numpy as jnp
import numpy as np

from kithara_lite.ops.rope import rope_table, rotate


def test_neighbouring_far_positions_stay_apart_in_bfloat16():
    positions, frequencies = np.array([[256, 257, 70_001]]), [1.0, 0.25]
    x = jnp.ones((1, 1, 3, 4), jnp.bfloat16)
    turned = rotate(x, rope_table(jnp.asarray(positions), frequencies, 1.0))
    exact = (1 + 1j) * np.exp(1j * positions[0, :, None] * frequencies)
    assert turned.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        turned[0, 0].astype(np.float32), np.hstack([exact.real, exact.imag]), atol=2**-7
    )
