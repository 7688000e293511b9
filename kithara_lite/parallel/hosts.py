"""Agreement between the hosts of a run.

Values go through the coordinator's key-value store, so they never queue behind work on the devices.
Every host must make the same calls in the same order, from one thread.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import distributed  # JAX has no public handle on the store; Orbax reaches it the same way

from kithara_lite.errors import TemporaryError, UserError

# A host may be hours behind while it writes an export. Heartbeats notice a dead one long before this.
_PATIENCE_MS = 24 * 3600 * 1000
_rounds = itertools.count()


def gather_from_hosts(value: Any) -> list[Any]:
    """Every host's JSON value, in host order. Returns once all hosts have called it."""
    if jax.process_count() == 1:
        return [value]
    client, this_round = distributed.global_state.client, next(_rounds)
    assert client is not None
    client.key_value_set(f"kithara/{this_round}/{jax.process_index():06}", json.dumps(value))
    client.wait_at_barrier("kithara", _PATIENCE_MS)
    if jax.process_index() == 0:
        client.key_value_delete(f"kithara/{this_round - 1}/")  # whoever passed the barrier has read it
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"kithara/{this_round}/"))]


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every host the UserError that the block raised on any, so that none is left waiting."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error
    reports = gather_from_hosts(failure and [str(failure), isinstance(failure, TemporaryError)])
    if failures := [(host, *report) for host, report in enumerate(reports) if report]:
        # All exit alike, or a launcher would restart some. A lasting failure outweighs a passing one.
        host, message, may_pass = min(failures, key=lambda one: one[2])
        if failure and isinstance(failure, TemporaryError) == may_pass:
            raise failure
        raise (TemporaryError if may_pass else UserError)(f"On host {host}: {message}")


def from_first_host(function: Callable[[], Any]) -> Any:
    """Call a function on host 0 alone, and give every host its JSON result or its UserError."""
    with failing_together():
        result = function() if jax.process_index() == 0 else None
    return gather_from_hosts(result)[0]
