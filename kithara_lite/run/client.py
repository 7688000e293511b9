"""TrainingClient: the weights, the optimizer's state and the compiled programs, under any training loop."""

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.checkpointing.files import run_notes
from kithara_lite.checkpointing.run_folder import check_same_model
from kithara_lite.config.loading import load_section
from kithara_lite.config.schema import TrainConfig
from kithara_lite.console import warn
from kithara_lite.data.batches.collator import collate, pack
from kithara_lite.data.example import Example
from kithara_lite.errors import UserError
from kithara_lite.inference.prompts import answer_limits
from kithara_lite.inference.requests import Decoding, Load, Request
from kithara_lite.inference.sampling import choose_sampling
from kithara_lite.models.network import Batch, Weights
from kithara_lite.objectives.sft import SFT
from kithara_lite.parallel.hosts import gather_from_hosts
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.planning.fitting import compile_to_fit, explaining_out_of_memory
from kithara_lite.training.balancing import router_weight
from kithara_lite.training.batch_shape import BatchProfile
from kithara_lite.training.model import FrozenModels, Trainable
from kithara_lite.training.optimizers import as_optax
from kithara_lite.training.state import TrainState, initial_state
from kithara_lite.training.step import AccumulatingStep, Metrics, TrainStep

# The shortest row that examples are packed into. A CPU is at full speed on short rows, and so pads less.
CPU_ROW, ACCELERATOR_ROW = 512, 2048


@dataclass(frozen=True)
class Losses:
    loss: float  # the mean over the examples, weighted by their loss masks
    mask: float  # the sum of those masks


@dataclass(frozen=True)
class Update:
    step: int  # updates so far
    loss: float  # over all the examples since the update before
    grad_norm: float
    learning_rate: float | None  # if the optimizer tells it
    skipped: bool  # the weights are as they were


@dataclass(frozen=True)
class Completion:
    prompt_ids: list[int]
    token_ids: list[int]  # with the stop token, unless it was cut off
    log_probs: list[float]  # of those, at the sampling temperature
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class _Accumulated:
    """Since the last update."""

    step: AccumulatingStep
    gradients: Weights  # of the summed loss
    loss: Any = 0.0  # that sum
    mask: float = 0.0
    rows: int = 0


class TrainingClient:
    """Trains `model` in place, in a loop of your own. With several hosts, all make the same calls.

        client = TrainingClient(model, optax.adamw(1e-4))
        for examples in batches:
            client.forward_backward(examples)
            client.optim_step()

    `seed` is for dropout and sampling. `per_device_batch_size` is the packed rows on a device at once.
    """

    def __init__(
        self, model: Trainable, optimizer: Any, *, seed: int = 0, per_device_batch_size: int = 1
    ) -> None:
        if not isinstance(model, Trainable):
            raise UserError(f"model is a {type(model).__name__}. Pass one from Model.from_preset.")
        given = {"seed": seed, "per_device_batch_size": per_device_batch_size}
        self.model, self._optimizer = model, as_optax(optimizer)
        self._settings, self._others = (
            load_section(TrainConfig, given, "TrainingClient"),
            FrozenModels(model, {}),
        )
        self._state: TrainState | None = None
        self._accumulated: _Accumulated | None = None
        self._fused: tuple[TrainStep, Any] | None = None
        # By the loss function, the examples' fields and the row length.
        self._programs: dict[tuple[Any, tuple[str, ...], int], tuple[Any, Any]] = {}
        self._finish: Any = None
        self._samplings = 0
        self._load = Load(0, 0, 0, 0, 1.0)  # grows to cover every call of `sample`, which so share programs

    def forward_backward(self, examples: Iterable[Example], loss: Callable[..., Any] | None = None) -> Losses:
        """Add the gradient of the examples' summed loss to that of earlier calls. They may be of any number
        and length. `loss(predictions, batch)` gives each position's loss, in place of the cross-entropy."""
        examples = [one for one in self._checked(examples) if one.loss_mask[1:].any()]
        if self._state is None and examples:
            self.model.as_decoder("forward_backward").accept_examples(examples)
        step, program = self._program(loss, examples)
        sums = self._accumulated = self._accumulated or _Accumulated(step, _zeros(step))
        mask, total = sum(float(one.loss_mask[1:].sum()) for one in examples), 0.0
        call = {"mask": np.float32(mask), "tokens": np.float32(sum(map(len, examples)))}
        with explaining_out_of_memory(lambda: step):
            for _, batch in _micro_batches(examples, step):
                given = (self._others.weights(), _on_devices(batch, step), self._current_state())
                gradients, part = program(sums.gradients, *given, call | {"first_row": np.int32(sums.rows)})
                # Kept in step with the gradient, so that an interrupted call leaves them consistent.
                counts = (sums.mask + float(batch["weights"].sum()), sums.rows + step.shape.rows)
                self._accumulated = _Accumulated(step, gradients, sums.loss + part, *counts)
                sums, total = self._accumulated, total + part
        return Losses(float(total) / mask if mask else 0.0, mask)

    def optim_step(self) -> Update:
        """Update the weights by the gradient since the last update, divided by the total loss mask."""
        sums, self._accumulated = self._accumulated, None
        if sums is None:
            raise UserError("optim_step has no gradient to apply. Call forward_backward first.")
        if not sums.mask:
            warn("No example since the last update had a token in its loss mask, so this one is skipped.")
            return Update(int(self.state.step), 0.0, 0.0, None, skipped=True)
        self._finish = self._finish or sums.step.jit_finish()
        mask, loss = np.float32(sums.mask), np.float32(float(sums.loss) / sums.mask)
        self.state, metrics = self._finish(self._current_state(), sums.gradients, mask, loss)
        values = jax.tree.map(lambda value: value.item(), metrics)
        if (failures := values["skipped_in_a_row"]) >= sums.step.max_skipped:
            self.state = replace(self.state, skipped_in_a_row=self.state.skipped_in_a_row * 0)
            raise UserError(
                f"The last {failures} updates were skipped, as their loss or gradient was not finite. Check "
                "the loss function and the examples' fields, or lower the learning rate."
            )
        figures = (values[name] for name in ("grad_norm", "learning_rate", "skipped"))
        return Update(int(self.state.step), float(loss), *figures)

    def log_probs(self, examples: Iterable[Example]) -> list[np.ndarray]:
        """For each example, each token's log-probability where its loss mask is set, and 0 elsewhere."""
        examples = self._checked(examples)
        step = self._step(None, (), self._row_length(None, (), examples))
        engine = replace(self.model.as_decoder("log_probs").engine(), network=step.network)
        found = [np.zeros(len(one), np.float32) for one in examples]
        for rows, batch in _micro_batches(examples, step):
            for numbers, segments, values in zip(
                rows, batch["segments"], engine.log_probs(batch), strict=True
            ):
                for segment, number in enumerate(numbers, 1):
                    found[number][1:] = values[segments == segment][:-1]
        return found

    def sample(
        self,
        prompts: Any,
        samples: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> list[list[Completion]]:
        """Each prompt's answers, by the weights as they are now. A prompt is as `Model.generate` takes it.
        Every call draws other random numbers, which follow from the seed and the number of calls."""
        model = self.model.as_decoder("sample")
        if not isinstance(samples, int) or samples < 1:
            raise UserError(f"samples is {samples!r}. Give a whole number above zero.")
        ids = model.text.codec().encode(prompts, chat=False)
        self.model.check_ids(min(map(min, ids)), max(map(max, ids)))
        limits = answer_limits(ids, None, max_new_tokens, model.network.spec.max_positions)
        requests = [Request(number, one, limits[number], range(samples)) for number, one in enumerate(ids)]
        stops = model.text.stop_ids if stop_token_ids is None else stop_token_ids
        sampling = choose_sampling(temperature, top_k, top_p)
        groups: list[list[Completion]] = [[] for _ in ids]
        engine, self._load = model.engine(), Load.of(requests).covering(self._load)
        decoding = Decoding(stops, sampling, self._settings.seed, self._samplings)
        for one in engine.stream(requests, decoding, engine.shape_for(self._load)):
            assert one.finish_reason
            groups[one.index].append(
                Completion(ids[one.index], one.token_ids, one.log_probs, one.finish_reason)
            )
        self._samplings += 1
        return groups

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the trained weights and the optimizer's state, as `folder/STEP`."""
        if self._accumulated:
            raise UserError(
                "A checkpoint can't hold the gradient of forward_backward. Call optim_step first."
            )
        checkpointer, step = Checkpointer(folder, use_async=False), int(self.state.step)
        if (latest := (checkpointer.latest_notes() or {}).get("tally", {}).get("step", 0)) > step:
            raise UserError(
                f"{folder} holds step {latest}, which is later than {step}. Save to another folder."
            )
        notes = run_notes(self.model.identity(), {"step": step}, step, self.model.notes())
        checkpointer.save_state(step, self._current_state(), notes | {"samplings": self._samplings})

    def load(self, folder: str | os.PathLike[str]) -> int:
        """Go on from the latest checkpoint in a folder, on any mesh, and return its step."""
        checkpointer = Checkpointer(folder)
        if not (notes := checkpointer.latest_notes()):
            raise UserError(f"There is no checkpoint with an optimizer's state in {folder}.")
        check_same_model(notes["identity"], self.model.identity())
        network = self.model.network
        self.model.adopt(notes["model"])
        if self.model.network != network:  # the checkpoint's adapter trains other token rows
            self._programs, self._finish = {}, None
        self.state, notes = checkpointer.restore_state(self._step().abstract_state) or (self.state, notes)
        self._accumulated, self._samplings = None, notes.get("samplings", 0)
        return int(self.state.step)

    def compile_update(self, step: TrainStep, others: FrozenModels) -> TrainStep:
        """Compile the program of `update`, and return its step with `remat: auto` settled."""
        self._fused, self._others = compile_to_fit(step), others
        return self._fused[0]

    def update(self, batches: Batch, steps: int) -> Metrics:
        """Start several whole updates in one dispatch, and return without waiting for them. `Trainer` uses
        this fused program, `TrainStep.dispatch`, since it knows its batches beforehand."""
        assert self._fused, "compile_update comes first"
        given = (self._current_state(), self._others.weights(), batches, np.int32(steps))
        self.state, metrics = self._fused[1](*given)
        return metrics

    @property
    def state(self) -> TrainState:
        """As the last update left it. It is made only when needed, as a resumed run brings its own."""
        if self._state is None:
            step = self._fused[0] if self._fused else self._step()
            self.state = state = initial_state(step.optimizer, self.model.trained, step.abstract_state)
            return state
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state, self.model.trained = state, state.weights  # the old ones were donated

    def _current_state(self) -> TrainState:
        """With any weights that the model was given since the last update."""
        state = self.state
        return replace(state, weights=self.model.trained)

    def _checked(self, examples: Iterable[Example]) -> list[Example]:
        given = list(examples) if isinstance(examples, Iterable) else None
        if given is None or not all(isinstance(one, Example) for one in given):
            raise UserError("Give a list of kithara_lite.Example, each Example(tokens, loss_mask).")
        self.model.as_decoder("A list of examples")
        checksum = 0
        for one in given:
            self.model.check_ids(one.tokens.min(), one.tokens.max())
            for array in (one.tokens, one.loss_mask, *one.fields.values()):
                checksum = zlib.crc32(array.tobytes(), checksum)
        if len(set(gather_from_hosts(checksum))) > 1:
            raise UserError("The hosts gave different examples. Give every host all of them, in one order.")
        return given

    def _program(self, loss: Any, examples: Sequence[Example]) -> tuple[AccumulatingStep, Any]:
        fields = tuple(sorted({name for one in examples for name in one.fields})) if loss else ()
        if uneven := [name for name in fields if any(name not in one.fields for one in examples)]:
            raise UserError(f"Only some of the examples have the field {uneven[0]}. Give it to all.")
        if not examples:
            return self._step(), None
        key = (loss, fields, self._row_length(loss, fields, examples))
        if key not in self._programs:
            self._programs[key] = compile_to_fit(self._step(*key))
        return self._programs[key]

    def _row_length(self, loss: Any, fields: tuple[str, ...], examples: Sequence[Example]) -> int:
        """The shortest that is compiled and holds every example, else a power of two."""
        longest = max(map(len, examples), default=1)
        compiled = (key[2] for key in self._programs if key[:2] == (loss, fields) and key[2] >= longest)
        least = CPU_ROW if first_device(self.model.network.mesh).platform == "cpu" else ACCELERATOR_ROW
        return min(compiled, default=max(least, 1 << (longest - 1).bit_length()))

    def _step(
        self, loss: Any = None, fields: tuple[str, ...] = (), length: int = CPU_ROW
    ) -> AccumulatingStep:
        network, at_once = self.model.network, self._settings.rows_at_once
        rows = at_once * row_shards(network.mesh)
        profile = BatchProfile(rows, at_once, length, length, length / 2, trained_share=0.5, fields=fields)
        program = (profile.tuned(network), self._optimizer, SFT(loss), profile.shape(network.mesh))
        return AccumulatingStep(
            *program, seed=self._settings.seed, router_loss=router_weight("auto", network)
        )


def _micro_batches(
    examples: Sequence[Example], step: TrainStep
) -> Iterable[tuple[list[list[int]], dict[str, Any]]]:
    """Each as its rows' example numbers and as arrays [rows, seq]. Empty rows fill the last."""
    count, length = step.shape.rows, step.shape.row_length
    packed = pack(examples, length)
    for first in range(0, len(packed), count):
        rows = [*packed[first : first + count], *[[]] * count][:count]
        yield (
            rows,
            collate([[examples[n] for n in row] for row in rows], length, None, step.shape.extra_fields),
        )


def _on_devices(batch: dict[str, np.ndarray], step: TrainStep) -> Batch:
    return step.shape.place({name: array[None, None] for name, array in batch.items()})


def _zeros(step: TrainStep) -> Weights:
    like, _ = step.network.abstract_weights()
    return {name: jnp.zeros(one.shape, one.dtype, device=one.sharding) for name, one in like.items()}
