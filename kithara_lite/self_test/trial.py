"""What a check is given, what it returns, and how that becomes a row of the table."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from kithara_lite.parallel.hosts import gather_from_hosts


class Skipped(Exception):
    """Why a check can't run here. It must be raised on all hosts or on none."""


class Comparison(NamedTuple):
    names: Sequence[str]
    found: Sequence[Any]
    expected: Sequence[Any]
    tolerance: float  # of each array's |found - expected| / |expected|


@dataclass
class Trial:
    """One run of one check."""

    folder: str | None = None  # that all hosts share
    note: str = ""
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """`phase` is compile or run."""
        start = time.perf_counter()
        yield
        self.seconds[phase] = time.perf_counter() - start

    def run(self, function: Callable[..., Any], *arrays: Any, **jit_options: Any) -> Any:
        """Compile a function and run it twice, since the first run also loads the program and its inputs."""
        with self.timing("compile"):
            compiled = jax.jit(function, **jit_options).lower(*arrays).compile()
        placed = jax.device_put(arrays, compiled.input_shardings[0])
        jax.block_until_ready(compiled(*placed))
        with self.timing("run"):
            return jax.block_until_ready(compiled(*placed))


Check = Callable[[Trial], Comparison]


@dataclass(frozen=True)
class Row:
    check: str
    status: str  # passed | skipped | failed
    error: float | None = None
    tolerance: float | None = None
    compile_seconds: float | None = None
    run_seconds: float | None = None
    note: str = ""


def run_check(name: str, check: Check, folder: str | None = None) -> Row:
    """All hosts call this together, and get the same row: a failure if any had one."""
    rows = [Row(**fields) for fields in gather_from_hosts(vars(_run_here(name, check, Trial(folder))))]
    if not (failed := [host for host, row in enumerate(rows) if row.status == "failed"]):
        return max(rows, key=lambda row: row.error or 0)
    row = rows[failed[0]]
    where = f"On {len(failed)} of {len(rows)} hosts, first on host {failed[0]}: " if len(rows) > 1 else ""
    return replace(row, note=where + row.note)


def _run_here(name: str, check: Check, trial: Trial) -> Row:
    try:
        names, found, expected, tolerance = check(trial)
        errors = dict(zip(names, map(_relative_error, found, expected), strict=True))
    except Skipped as reason:
        return Row(name, "skipped", note=str(reason))
    except Exception as error:  # kernels and compilers refuse with errors of every kind
        return Row(name, "failed", note=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    wrong = [f"{part}: off by {error:.2g}" for part, error in errors.items() if not error <= tolerance]
    worst = math.nan if any(map(math.isnan, errors.values())) else max(errors.values())
    note = "; ".join(filter(None, [*wrong, trial.note]))
    seconds = (trial.seconds.get("compile"), trial.seconds.get("run"))
    return Row(name, "failed" if wrong else "passed", worst, tolerance, *seconds, note)


def _relative_error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        raise ValueError(f"The result has the shape {found.shape}, and should have {expected.shape}.")
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
