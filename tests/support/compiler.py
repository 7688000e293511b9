"""For test modules whose time is mostly compilation. Import the fixture, and it applies to the module."""

import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def hasty_compiler():
    """XLA skips its costlier optimisations, here and in subprocesses."""
    before = jax.config.read("jax_disable_most_optimizations")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
        yield
    jax.config.update("jax_disable_most_optimizations", before)
