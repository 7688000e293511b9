"""Compiler settings: the options for each chip, and the cache that outlives the process."""

from pathlib import Path
from typing import Any

import jax


def default_compiler_options(device: Any) -> dict[str, Any]:
    return {}


def keep_compiled_programs(cache: Path) -> None:
    """Turn on JAX's persistent cache, unless the user has already pointed it somewhere."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
