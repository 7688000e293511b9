"""Saves a run in the background, keeps the right checkpoints, and restores the latest good one."""

import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

import jax

from kithara_lite import storage
from kithara_lite.checkpointing import files
from kithara_lite.checkpointing.files import VERSION, Arrays, DamagedCheckpoint, Manifest, flatten
from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.console import warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.parallel.hosts import failing_together, from_first_host, gather_from_hosts
from kithara_lite.reporting.records import Record

_unreported_saves: set[Future[None]] = set()


def _finish_saves() -> None:
    for pending in _unreported_saves:
        if error := pending.exception():
            warn(str(error))


# A script may end with a save in progress. Plain atexit comes too late: Orbax can't start threads by then.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]  # noqa: SLF001


class Checkpointer:
    """Sharded checkpoints in a local or `gs://` folder. With several hosts, all make the same calls.

    Give one to a `Trainer`, which saves and resumes its whole state, or use it on a model's trained weights:

        checkpointer = Checkpointer("checkpoints", model)
        checkpointer.save(100, blocking=True)
        checkpointer.load()
    """

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str],
        model: Any = None,
        use_async: bool = True,
        save_interval_steps: int | None = 100,
        max_to_keep: int = 5,
        *,
        save_interval_minutes: float | None = None,
        keep_best: bool = False,
    ) -> None:
        if save_interval_steps == -1:  # Kithara's way to say never
            save_interval_steps = None
        for name, count in {"max_to_keep": max_to_keep, "save_interval_steps": save_interval_steps}.items():
            if not (isinstance(count, int) and count > 0) and (count is not None or name == "max_to_keep"):
                raise UserError(f"Checkpointer's {name} is {count!r}. Give a whole number above zero.")
        if save_interval_minutes is not None and not save_interval_minutes > 0:
            raise UserError(
                f"Checkpointer's save_interval_minutes is {save_interval_minutes}, not above zero."
            )
        self.checkpoint_dir = storage.resolve(checkpoint_dir)
        self.model = model
        self.use_async = use_async
        self.save_interval_steps = save_interval_steps
        self.save_interval_minutes = save_interval_minutes
        self.max_to_keep = max_to_keep
        self.keep_best = keep_best
        self.best_by = "eval_loss"  # what `keep_best` ranks by. A run sets it from `evaluation.best_by`
        self.longest_save_seconds = 0.0
        self._last_save = time.monotonic()
        self._loaded_step: int | None = None
        self._damaged: set[int] = set()
        self._pending: Future[None] | None = None

    def save(self, step: int, blocking: bool = False) -> None:
        """Save the model's trained weights: with LoRA, the adapter alone."""
        model = self._model()
        notes = {"model": model.notes()} | self._first_notes([step])  # a trainer's notes of this step stay
        self._save(step, flatten({"weights": model.trained}), notes, None, {})
        if blocking:
            self.wait()

    def load(self, step: int | None = None) -> int:
        """Put a checkpoint's weights into the model, and return its step. Default: the latest good one."""
        model, steps = self._model(), self._steps()
        if not steps or (step is not None and step not in steps):
            found = f"It has steps {', '.join(map(str, sorted(steps)))}." if steps else "It has none."
            which = "to load" if step is None else f"of step {step}"
            raise UserError(f"There is no checkpoint {which} in {self.checkpoint_dir}. {found}")
        steps = steps if step is None else [step]
        with adopting(model, self._first_notes(steps).get("model", {})) as like:
            self._loaded_step, tree, _ = self._restore({"weights": like}, steps)
        model.trained = tree["weights"]
        return self._loaded_step

    def save_state(
        self,
        step: int,
        state: Any,
        notes: dict[str, Any],
        eval_loss: float | None = None,
        scores: Record | None = None,
    ) -> None:
        """Start saving a TrainState, which may be donated as soon as this returns. `notes` is any JSON."""
        self._save(step, flatten(state), notes, eval_loss, scores or {})

    def scores(self, step: int) -> Record:
        """The evaluation metrics that were measured at a checkpoint's step."""
        manifest = self._first_manifest([step])[1]
        return manifest and _scores_in(manifest)

    def evaluations(self) -> dict[int, Record]:
        """The evaluation metrics of the checkpoints that have any, by step, the best first."""
        steps = self._steps()
        return {step: self.scores(step) for step in from_first_host(lambda: self._best_first(steps))}

    def amend_scores(self, evaluations: dict[int, Record]) -> None:
        """Replace the evaluation metrics that are stored with these steps."""
        for step, scores in evaluations.items():
            others = {name: value for name, value in scores.items() if name != "loss"}
            self._amend(step, {"eval_loss": scores["loss"], "scores": others})

    def weights_of(self, step: int, abstract_weights: Arrays) -> Arrays | None:
        """That checkpoint's trained weights, or None if it is damaged."""
        try:
            return self._restore({"weights": abstract_weights}, [step])[1]["weights"]
        except UserError:
            if step in self._damaged:
                return None
            raise

    def latest_notes(self) -> dict[str, Any] | None:
        """The notes of the latest state whose manifest can be read. No array is loaded."""
        return self._first_manifest(self._state_steps())[1].get("notes") or None

    def amend_notes(self, news: dict[str, Any]) -> int | None:
        """Add to the notes of the latest state, and return its step. None if there is none."""
        step, manifest = self._first_manifest(self._state_steps())
        if step is not None:
            self._amend(step, {"notes": manifest["notes"] | news})
        return step

    def restore_state(self, abstract_state: Any) -> tuple[Any, dict[str, Any]] | None:
        """The latest good state, sharded as `abstract_state` is, and its notes."""
        steps = self._state_steps()
        if steps and self._loaded_step not in (None, steps[0]):
            raise UserError(
                f"Step {self._loaded_step} was loaded, but training would resume from step {steps[0]} in "
                f"{self.checkpoint_dir}. To train on from the loaded weights, give the Trainer a new folder."
            )
        return self._restore(abstract_state, steps)[1:] if steps else None

    def restore_weights(
        self, abstract_weights: Arrays, best: bool = False
    ) -> tuple[int, Arrays, dict[str, Any]] | None:
        """The step, trained weights and notes of the latest good checkpoint, or of the best evaluated one."""
        steps = self._steps()
        if not steps:
            return None
        if best:
            ranked = from_first_host(lambda: self._best_first(steps))
            steps = ranked + [step for step in steps if step not in ranked]
        step, tree, notes = self._restore({"weights": abstract_weights}, steps)
        return step, tree["weights"], notes

    def time_is_up(self) -> bool:
        """Whether `save_interval_minutes` have passed since the last save, by this host's clock."""
        return time.monotonic() - self._last_save >= 60 * (self.save_interval_minutes or math.inf)

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        # Hosts compare notes each second, since those whose write went well would wait for one that failed.
        while pending:
            finished = bool(futures.wait([pending], timeout=1).done)
            with failing_together():
                if finished:
                    _unreported_saves.discard(pending)
                    pending.result()
            if all(gather_from_hosts(finished)):
                return

    def _model(self) -> Any:
        if self.model is None:
            raise UserError("This Checkpointer has no model. Make it with Checkpointer(folder, model=model).")
        if not hasattr(self.model, "trained"):
            raise UserError(
                "Wrap a Keras or NNX model in CustomModel(...) before giving it to a Checkpointer."
            )
        return self.model

    def _steps(self) -> list[int]:
        """Committed steps, latest first. Host 0 lists them, so that all hosts try the same ones."""
        self.wait()
        return from_first_host(lambda: sorted(files.list_folders(self.checkpoint_dir)[0], reverse=True))

    def _state_steps(self) -> list[int]:
        """The steps that a run can resume from, latest first. Those that `save` wrote hold only weights."""
        steps = self._steps()
        bare = from_first_host(lambda: [step for step, one in self._manifests(steps) if _lacks_state(one)])
        return [step for step in steps if step not in bare]

    def _first_notes(self, steps: list[int]) -> dict[str, Any]:
        there = [step for step in self._steps() if step in steps]
        return self._first_manifest(there)[1].get("notes", {})

    def _first_manifest(self, steps: list[int]) -> tuple[int | None, Manifest]:
        """The first of these steps whose manifest can be read, and that manifest, on every host."""
        return from_first_host(lambda: next(self._manifests(steps), (None, {})))

    def _amend(self, step: int, news: Manifest) -> None:
        if self._first_manifest([step])[1]:
            from_first_host(lambda: files.amend_manifest(self.checkpoint_dir / str(step), news))

    def _manifests(self, steps: list[int]) -> Iterator[tuple[int, Manifest]]:
        for step in steps:
            with suppress(DamagedCheckpoint):
                if step not in self._damaged:
                    yield step, files.read_manifest(self.checkpoint_dir / str(step))

    def _best_first(self, steps: list[int]) -> list[int]:
        ranks = [(ranking(_scores_in(one), self.best_by), step) for step, one in self._manifests(steps)]
        return [step for _, step in sorted((rank, step) for rank, step in ranks if rank is not None)]

    def _save(
        self, step: int, arrays: Arrays, notes: dict[str, Any], eval_loss: float | None, scores: Record
    ) -> None:
        if not isinstance(step, Integral) or step < 0:
            raise UserError(f"A checkpoint's step is a whole number from 0 up, not {step!r}.")
        try:
            self.wait()
        except TemporaryError as error:  # the earlier save's, which this one makes up for
            warn(str(error))
        manifest = {
            "format": VERSION,
            "notes": notes,
            "eval_loss": float(eval_loss) if eval_loss is not None and math.isfinite(eval_loss) else None,
            "arrays": files.describe(arrays),
        } | ({"scores": scores} if scores else {})
        self._last_save = time.monotonic()
        if not from_first_host(lambda: self._make_room(step, manifest)):
            return
        self._damaged.discard(step)
        with self._explaining_failure(step):
            writing = files.start_writing(self.checkpoint_dir / str(step), arrays, manifest)
        background = ThreadPoolExecutor(1, "checkpoint")
        self._pending = background.submit(self._finish, step, writing)
        _unreported_saves.add(self._pending)
        background.shutdown(wait=False)
        if not self.use_async:
            self.wait()

    def _make_room(self, step: int, manifest: Manifest) -> bool:
        """Clear the way for a save. False if these very arrays are there already; then only notes change."""
        with self._explaining_failure(step):
            storage.retried(self.checkpoint_dir.mkdir, parents=True, exist_ok=True)
            committed, unfinished = files.list_folders(self.checkpoint_dir)
            for folder in unfinished:
                files.remove(folder)
            stored = dict(self._manifests([step])).get(step) if step in committed else None
            if stored and all(stored["arrays"].get(name) == new for name, new in manifest["arrays"].items()):
                keys = ("notes", "eval_loss", "scores")
                news = {key: manifest[key] for key in keys if manifest.get(key) not in ({}, None)}
                if stored | news != stored:
                    files.amend_manifest(committed[step], news)
                return False
            if step in committed:
                files.remove(committed[step])
            return True

    def _finish(self, step: int, writing: Any) -> None:
        """Wait for the write in the background. Older checkpoints are deleted only once it is committed."""
        with self._explaining_failure(step):
            writing.result()
        if jax.process_index() == 0:
            try:
                with storage.explained(self.checkpoint_dir):
                    self._rotate(step)
            except UserError as error:
                warn(f"Step {step} is saved, but older checkpoints were not removed. {error}")
        self.longest_save_seconds = max(self.longest_save_seconds, time.monotonic() - self._last_save)

    def _rotate(self, step: int) -> None:
        """Delete old checkpoints. A damaged one isn't counted, and goes once it is older than the rest."""
        committed, _ = files.list_folders(self.checkpoint_dir)
        good = [number for number, _ in self._manifests(sorted(committed, reverse=True))]
        latest, best = good[: self.max_to_keep], self._best_first(good)[:1] if self.keep_best else []
        for old in committed.keys() - {step, *best}:
            if old < min(latest, default=0):
                files.remove(committed[old])

    @contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (UserError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            raise (TemporaryError if storage.may_pass(error) else UserError)(
                f"Could not save step {step} in {self.checkpoint_dir}: {files.brief(error)}\n"
                "Earlier checkpoints are kept. Check the disk, the network and your access, and run again."
            ) from error

    def _restore(self, like: Any, steps: list[int]) -> tuple[int, Any, dict[str, Any]]:
        """Load the first undamaged one of `steps`, as a tree with the shapes and shardings of `like`."""
        wanted = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            for name, leaf in flatten(like).items()
        }
        for step in steps:
            try:
                arrays, manifest = self._read(step, wanted)
            except DamagedCheckpoint as damage:
                warn(
                    f"The checkpoint {self.checkpoint_dir / str(step)} is damaged, and is not used: {damage}"
                )
                self._damaged.add(step)
                continue
            self._last_save = time.monotonic()
            tree = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
            return step, tree, manifest["notes"]
        raise UserError(
            f"No checkpoint in {self.checkpoint_dir} could be loaded: step {', '.join(map(str, steps))} "
            "is damaged. Bring back a copy, or move that folder away to start afresh."
        )

    def _read(self, step: int, wanted: Arrays) -> tuple[Arrays, Manifest]:
        folder = self.checkpoint_dir / str(step)
        if not (manifest := self._first_manifest([step])[1]):
            raise DamagedCheckpoint("its record is missing or unreadable, or it failed to load before")
        _check_fit(f"The checkpoint {folder}", manifest["arrays"], wanted)
        arrays = files.read_arrays(folder, wanted)
        for name, found in files.describe(arrays).items():
            if found != manifest["arrays"][name]:
                raise DamagedCheckpoint(f"the checksum of {name} is wrong")
        return arrays, manifest


def _scores_in(manifest: Manifest) -> Record:
    return {"loss": manifest["eval_loss"]} | manifest.get("scores", {})


def _lacks_state(manifest: Manifest) -> bool:
    return all(name.startswith("weights.") for name in manifest["arrays"])


@contextmanager
def adopting(model: Any, notes: dict[str, Any]) -> Iterator[Arrays]:
    """Shape a model by a checkpoint's notes, and give its trained weights' shapes. A failure undoes it."""
    before = model.notes()
    try:
        yield model.adopt(notes)
    except BaseException:
        model.adopt(before)
        raise


def _check_fit(place: str, stored: dict[str, Any], wanted: Arrays) -> None:
    parts = {name.partition(".")[0] for name in wanted} | ({"optimizer"} if "step" in wanted else set())
    for name in [*wanted, *(name for name in stored if name.partition(".")[0] in parts)]:
        was = stored[name]["type"] if name in stored else "absent"
        needed = files.type_of(wanted[name]) if name in wanted else "absent"
        if was != needed:
            raise UserError(
                f"{place} doesn't fit this run: {name} is {was} there, and {needed} here. "
                "Use the model, LoRA settings and optimizer that it was saved with, or another folder."
            )
