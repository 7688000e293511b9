"""The cache of compiled programs, which outlives the process."""

from pathlib import Path

import jax


def keep_compiled_programs(cache: Path) -> None:
    """Turn on JAX's persistent cache, unless the user has already pointed it somewhere."""
    # Only host 0 writes the cache. GPU hosts tune kernels together, and would wait for one that had a hit.
    may_hang = jax.process_count() > 1 and jax.default_backend() == "gpu"
    if jax.config.values["jax_compilation_cache_dir"] is None and not may_hang:
        jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
