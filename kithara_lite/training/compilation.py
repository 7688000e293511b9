"""The cache of compiled programs, which outlives the process."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

_read_entry = compilation_cache.get_executable_and_time


def keep_compiled_programs(cache: Path) -> None:
    """Turn on JAX's persistent cache, unless the user has already pointed it somewhere."""
    compilation_cache.get_executable_and_time = _read_or_drop_entry
    # Only host 0 writes the cache. GPU hosts tune kernels together, and would wait for one that had a hit.
    may_hang = jax.process_count() > 1 and jax.default_backend() == "gpu"
    if jax.config.values["jax_compilation_cache_dir"] is None and not may_hang:
        jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _read_or_drop_entry(cache_key: str, *arguments: Any, **options: Any) -> tuple[Any, int | None]:
    """JAX writes an entry in place and never replaces one, so what a kill cut off would stay for good."""
    try:
        return _read_entry(cache_key, *arguments, **options)
    except OSError:
        raise  # the entry may be whole: JAX warns, and compiles
    except Exception:  # each decompressor has an error of its own
        with suppress(OSError):
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
        return None, None
