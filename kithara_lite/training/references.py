"""The reference log-probabilities of a full DPO fine-tune, whose reference model is gone after one update."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from etils import epath

from kithara_lite.parallel.hosts import from_first_host
from kithara_lite.reporting.files import write_whole
from kithara_lite.training.feed import BatchSource


@dataclass(frozen=True)
class WithReference:
    """Preference batches that carry each sequence's reference log-probability at its first position."""

    source: BatchSource
    log_probs: np.ndarray

    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        batch = self.source.batch(step, rows)
        is_first = (batch["positions"] == 0) & (batch["segments"] > 0)
        return batch | {"reference": np.where(is_first, self.log_probs[batch["sequences"]], 0)}


@dataclass(frozen=True)
class KeptReferences:
    """Beside the checkpoints, since the model that a resumed run is given may already be trained."""

    folder: epath.Path
    is_resuming: bool

    def get(self, name: str, score: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.folder / f"reference-{name}.npy"
        if self.is_resuming and from_first_host(path.exists):
            return np.load(io.BytesIO(path.read_bytes()))
        log_probs, contents = score(), io.BytesIO()
        np.save(contents, log_probs)
        from_first_host(lambda: write_whole(path, contents.getvalue()))
        return log_probs
