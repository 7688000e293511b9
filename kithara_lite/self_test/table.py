"""The list of checks, and the table that they fill. A new kernel gets a function, and a line here."""

import os
from collections.abc import Iterator
from functools import partial

import jax

from kithara_lite.config.schema import DistributedConfig
from kithara_lite.console import say
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.self_test.kernels import (
    attention,
    chunked_delta_rule,
    chunked_loss,
    exchange,
    grouped_product,
    quantized_product,
    skipped_blocks,
)
from kithara_lite.self_test.training import (
    generation,
    mesh_axis,
    one_device,
    save_and_restore,
    shared_prompts,
)
from kithara_lite.self_test.trial import Check, Row, run_check

# Lengths are such that every kernel has several blocks or chunks, at the sizes that training gives it.
CHECKS: dict[str, Check] = {
    "splash, head 128: segments": partial(attention, kernel="splash", size=128, length=2048),
    "splash, head 64: window": partial(attention, kernel="splash", size=64, length=1024, window=200),
    "splash, head 256: window, cap": partial(
        attention, kernel="splash", size=256, length=1024, window=200, cap=50.0
    ),
    "splash, head 64: sinks": partial(
        attention, kernel="splash", size=64, length=1024, window=128, has_sinks=True
    ),
    "splash, head 512: segments": partial(attention, kernel="splash", size=512, length=768),
    "splash: skipped blocks": partial(skipped_blocks, length=2048),
    "cuDNN, head 128: segments": partial(attention, kernel="cudnn", size=128, length=2048),
    "cuDNN, head 64: window": partial(attention, kernel="cudnn", size=64, length=1024, window=200),
    "cuDNN, head 64: blocks, sinks": partial(attention, kernel="cudnn", size=64, length=4096, has_sinks=True),
    "cuDNN, head 256: segments": partial(attention, kernel="cudnn", size=256, length=1024),
    "GPU's XLA attention: cap": partial(
        attention, kernel="xla", size=256, length=1500, window=600, cap=50.0, fixed_loops=True
    ),
    "GPU's XLA attention: sinks": partial(
        attention, kernel="xla", size=64, length=1024, has_sinks=True, fixed_loops=True
    ),
    "XLA attention: window, cap": partial(
        attention, kernel="xla", size=64, length=1024, window=200, cap=50.0
    ),
    "XLA attention: sinks": partial(attention, kernel="xla", size=64, length=1024, has_sinks=True),
    "chunked delta rule": partial(chunked_delta_rule, length=400, size=128),
    "chunked loss": partial(chunked_loss, positions=10_000),
    "chunked loss: sparse, cap": partial(chunked_loss, positions=4000, sparse=True, cap=5.0),
    "int8 product": partial(quantized_product, scheme="int8"),
    "nf4 product": partial(quantized_product, scheme="nf4"),
    "grouped matmul by megablox": partial(grouped_product, kernel="megablox", inputs=2880, outputs=768),
    "grouped matmul, batched": partial(grouped_product, kernel="batched", inputs=512, outputs=384),
    "grouped matmul by a loop": partial(grouped_product, kernel="loop", inputs=512, outputs=384),
    "updates on one device": one_device,
    "mesh: data": partial(mesh_axis, axis="data"),
    "mesh: fsdp": partial(mesh_axis, axis="fsdp"),
    "mesh: tensor": partial(mesh_axis, axis="tensor"),
    "mesh: context": partial(mesh_axis, axis="context"),
    "mesh: expert": exchange,
    "generation": generation,
    "GRPO with shared prompts": shared_prompts,
    "save and restore": save_and_restore,
}
_SETTINGS = ("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COLUMNS = {"check": 29, "result": 7, "error": 7, "limit": 7, "compile s": 9, "run ms": 8, "note": 4}


def self_test(versions: str, folder: str | None) -> Iterator[Row]:
    """Print a Markdown table a row at a time, so that a hang or a crash shows where it happened."""
    start_runtime(DistributedConfig())
    say(versions)
    say(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}, hosts: {jax.process_count()}")
    if settings := [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]:
        say(f"Settings: {' '.join(settings)}")
    if jax.default_backend() == "cpu":
        say(
            "This is a CPU, so the TPU's kernels run in interpret mode: that checks their logic, and no chip."
        )
    say("")
    _say_line(*_COLUMNS)
    _say_line(*("-" * width for width in _COLUMNS.values()))
    for name, check in CHECKS.items():
        row = run_check(name, check, folder)
        _say_line(
            name,
            row.status.replace("failed", "FAILED"),
            _shown(row.error, ".1e"),
            _shown(row.tolerance, "g"),
            _shown(row.compile_seconds, ".1f"),
            _shown(row.run_seconds and 1000 * row.run_seconds, ".1f"),
            row.note.replace("|", "\\|"),
        )
        yield row


def _say_line(*cells: str) -> None:
    say(f"| {' | '.join(map(str.ljust, cells, _COLUMNS.values()))} |")


def _shown(number: float | None, style: str) -> str:
    return "" if number is None else format(number, style)
