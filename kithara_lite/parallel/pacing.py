"""How far the host may run ahead of the devices."""

from typing import Any

import jax

# Enough to keep an accelerator busy. XLA's CPU backend can deadlock with 32 queued programs that have
# collectives, and a result may take several programs.
MOST_PENDING = 4


def add_pending(results: list[Any], result: Any) -> None:
    """Append a result that is still being computed, and wait until few such are left."""
    results.append(result)
    jax.block_until_ready(results[-MOST_PENDING - 1 : -MOST_PENDING])
