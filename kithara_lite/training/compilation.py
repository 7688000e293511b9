"""Compiling the training step, and the cache of compiled programs, which outlives the process."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.training.step import TrainStep

_read_entry = compilation_cache.get_executable_and_time


def compile_step(step: TrainStep) -> jax.stages.Compiled:
    """The step's program. Our own compiler options only make it faster, so those that the compiler refuses
    are left out, with a warning. One that the user set is the user's to correct."""
    lowered = step.lower()
    try:
        return lowered.compile()
    except (jax.errors.JaxRuntimeError, ValueError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        options, words = step.all_compiler_options(), set(re.findall(r"\w+", str(error)))
        # An option that the compiler knows may still fail later, in an error that names none.
        suspects = [name for name in options if name in words] or list(options)
        if ours := [name for name in suspects if name not in step.compiler_options]:
            warn(
                f"The compiler refused the step: {first_line(error)}\nGoing on without our own options "
                f"{', '.join(ours)}, which may be slower. To skip this try, set each to null in "
                "train.compiler_options."
            )
            return compile_step(
                replace(step, compiler_options={**step.compiler_options, **dict.fromkeys(ours)})
            )
        if not suspects:
            raise
        raise UserError(
            f"The compiler refused the step: {first_line(error)}\nCheck train.compiler_options "
            f"({', '.join(suspects)}): each must be an XLA option for this kind of device."
        ) from error


def is_out_of_memory(error: Exception) -> bool:
    from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and not isinstance(error, UserError)
    return from_jax and bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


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
