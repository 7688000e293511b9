"""TrainingClient: the weights, the optimizer's state and the compiled programs, under any training loop."""

import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from kithara_lite.checkpointing.checkpointer import Checkpointer, adopting
from kithara_lite.checkpointing.files import run_notes
from kithara_lite.checkpointing.run_folder import check_same_model
from kithara_lite.config.loading import load_section
from kithara_lite.config.schema import TrainConfig
from kithara_lite.console import warn
from kithara_lite.data.batches.collator import collate, image_budget, pack
from kithara_lite.data.example import Example, images_of
from kithara_lite.errors import UserError
from kithara_lite.inference.prompts import answer_limits
from kithara_lite.inference.requests import Decoding, Load, Request
from kithara_lite.inference.sampling import choose_sampling
from kithara_lite.interrupts import holding_ctrl_c
from kithara_lite.models.network import Batch, Weights
from kithara_lite.objectives.sft import SFT, loss_fingerprint
from kithara_lite.parallel.hosts import gather_from_hosts
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.pacing import add_pending
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.planning.fitting import compile_to_fit, explaining_out_of_memory
from kithara_lite.training.balancing import router_weight
from kithara_lite.training.batch_shape import BatchProfile
from kithara_lite.training.model import FrozenModels, Trainable
from kithara_lite.training.optimizers import as_optax
from kithara_lite.training.state import TrainState
from kithara_lite.training.step import AccumulatingStep, Metrics, TrainStep

# The shortest row that examples are packed into. A CPU is at full speed on short rows, and so pads less.
CPU_ROW, ACCELERATOR_ROW = 512, 2048
MOST_PROGRAMS = 8  # that are kept compiled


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
class SampledAnswer:
    prompt_ids: list[int]
    token_ids: list[int]  # with the stop token, unless it was cut off
    log_probs: list[float]  # of those, at the sampling temperature
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class _Accumulated:
    """Since the last update."""

    gradients: Weights | None = None  # of the summed loss
    loss: float = 0.0  # that sum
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
        self._settings = load_section(TrainConfig, given, "TrainingClient")
        self._others, self._mesh, self._has_trained = FrozenModels(model, {}), model.network.mesh, False
        self._state: TrainState | None = None
        self._accumulated: _Accumulated | None = None
        self._fused: tuple[TrainStep, Any] | None = None
        # By the loss's fingerprint, the examples' fields, the row length and a row's image tokens.
        self._programs: dict[tuple[str, tuple[str, ...], int, int], tuple[Any, Any]] = {}
        self._finish: Any = None
        self._samplings = 0
        self._load = Load(0, 0, 0, 0, 1.0)  # grows to cover every call of `sample`, which so share programs
        self._peak_rate = np.float32(0)  # of `update`, if its optimizer is a config's

    def forward_backward(self, examples: Iterable[Example], loss: Callable[..., Any] | None = None) -> Losses:
        """Add the gradient of the examples' summed loss to that of earlier calls. They may be of any number
        and length. `loss(predictions, batch)` gives each position's loss, in place of the cross-entropy."""
        examples = [one for one in self._checked(examples) if one.loss_mask[1:].any()]
        earlier = self._accumulated = self._accumulated or _Accumulated()
        if not examples:
            return Losses(0.0, 0.0)
        if not self._has_trained:  # the data may add token rows to the adapter, and so to the state
            self.model.as_decoder("forward_backward").accept_examples(examples)
            self._state, self._programs = None, {}
        step, program = self._program(loss, examples)
        state, self._has_trained = self._current_state(), True
        mask, rows = sum(float(one.loss_mask[1:].sum()) for one in examples), earlier.rows
        losses: list[jax.Array] = []
        call = {"mask": np.float32(mask), "tokens": np.float32(sum(map(len, examples)))}
        gradients, self._accumulated = earlier.gradients or _zeros(step), None  # the program donates them
        try:
            with explaining_out_of_memory(lambda: step):
                for numbers, batch in self._micro_batches(examples, step):
                    given = (self._others.weights(), _on_devices(batch, step), state)
                    gradients, part = program(gradients, *given, call | {"first_row": np.int32(rows)})
                    rows += sum(map(bool, numbers))
                    add_pending(losses, part)
                total = sum(map(float, losses))
        except BaseException:
            warn("forward_backward didn't finish, so the gradient since the last update is dropped.")
            raise
        self._accumulated = _Accumulated(gradients, earlier.loss + total, earlier.mask + mask, rows)
        return Losses(total / mask, mask)

    def optim_step(self) -> Update:
        """Update the weights by the gradient since the last update, divided by the total loss mask."""
        if (sums := self._accumulated) is None:
            raise UserError("optim_step has no gradient to apply. Call forward_backward first.")
        if not sums.mask:
            self._accumulated = None
            warn("No example since the last update had a token in its loss mask, so this one is skipped.")
            return Update(int(self.state.step), 0.0, 0.0, None, skipped=True)
        self.model.move_to(self._mesh)
        self._finish = self._finish or self._step().jit_finish()
        mask, loss = np.float32(sums.mask), np.float32(sums.loss / sums.mask)
        with holding_ctrl_c():  # the old weights are donated
            self.state, metrics = self._finish(self._current_state(), sums.gradients, mask, loss)
            self._accumulated = None
        values = jax.tree.map(lambda value: value.item(), metrics)
        if (failures := values["skipped_in_a_row"]) >= self._settings.max_skipped_updates:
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
        step = self._step(None, (), *self._row_sizes("", (), examples))
        engine = replace(self.model.as_decoder("log_probs").engine(), network=step.network)
        found = [np.zeros(len(one), np.float32) for one in examples]
        for rows, batch in self._micro_batches(examples, step):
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
    ) -> list[list[SampledAnswer]]:
        """Each prompt's answers, by the weights as they are now. A prompt is as `Model.generate` takes it.
        Every call draws other random numbers, which follow from the seed and the number of calls."""
        model = self.model.as_decoder("sample")
        if not isinstance(samples, Integral) or samples < 1:
            raise UserError(f"samples is {samples!r}. Give a whole number above zero.")
        if not isinstance(stop_token_ids, Collection | None) or isinstance(stop_token_ids, str):
            raise UserError(f"stop_token_ids is {stop_token_ids!r}. Give a list of token ids.")
        ids = model.text.codec().encode(prompts, chat=False)
        settings = (samples, max_new_tokens, temperature, top_k, top_p, stop_token_ids)
        _check_hosts_agree([str((ids, list(map(images_of, ids)), settings)).encode()], "prompts or settings")
        self.model.check_ids(min(map(min, ids)), max(map(max, ids)))
        for prompt in ids:
            model.check_images(prompt, images_of(prompt))
        limits = answer_limits(ids, None, max_new_tokens, model.network.spec.max_positions)
        requests = [Request(number, one, limits[number], range(samples)) for number, one in enumerate(ids)]
        stops = model.text.stop_ids if stop_token_ids is None else stop_token_ids
        sampling = choose_sampling(temperature, top_k, top_p)
        groups: list[list[SampledAnswer]] = [[] for _ in ids]
        engine, self._load = model.engine(), Load.of(requests).covering(self._load)
        decoding = Decoding(stops, sampling, self._settings.seed, self._samplings)
        for one in engine.stream(requests, decoding, engine.shape_for(self._load)):
            assert one.finish_reason
            groups[one.index].append(
                SampledAnswer(ids[one.index], one.token_ids, one.log_probs, one.finish_reason)
            )
        self._samplings += 1
        return groups

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the trained weights and the optimizer's state, as `folder/STEP`."""
        if self._accumulated:
            raise UserError("A checkpoint can't hold forward_backward's gradient. Call optim_step first.")
        checkpointer = Checkpointer(folder, use_async=False, max_to_keep=sys.maxsize)
        state, identity = self._current_state(), self.model.identity()
        step = int(state.step)
        if there := checkpointer.latest_notes():
            if "client" not in there:
                raise UserError(f"{folder} holds a Trainer's checkpoints. Save to another folder.")
            check_same_model(there["identity"], identity)
            if (latest := there["last_step"]) > step:
                raise UserError(f"{folder} holds step {latest}, which is later than {step}. Save elsewhere.")
        notes = run_notes(identity, {"step": step}, step, self.model.notes())
        notes["client"] = {"seed": self._settings.seed, "samplings": self._samplings}
        checkpointer.save_state(step, state, notes)

    def load(self, folder: str | os.PathLike[str]) -> int:
        """Go on from the latest checkpoint in a folder, on any mesh, and return its step."""
        checkpointer, network = Checkpointer(folder), self.model.network
        if not (notes := checkpointer.latest_notes()):
            raise UserError(
                f"There is no checkpoint with an optimizer's state in {folder}. Give the folder that was "
                "given to save, which holds a folder for each step."
            )
        check_same_model(notes["identity"], self.model.identity())
        with adopting(self.model, notes["model"]):
            restored = checkpointer.restore_state(self._step().abstract_state)
        assert restored
        self.state, notes = restored
        own = notes.get("client", {"seed": self._settings.seed, "samplings": 0})
        if (self.model.network, own["seed"]) != (network, self._settings.seed):
            self._programs, self._finish = {}, None
        self._settings, self._mesh = self._settings.model_copy(update={"seed": own["seed"]}), network.mesh
        self._accumulated, self._samplings, self._has_trained = None, own["samplings"], bool(self.state.step)
        return int(self.state.step)

    def compile_update(self, step: TrainStep, others: FrozenModels) -> TrainStep:
        """Compile the program of `update`, and return its step with `remat: auto` settled."""
        self._fused, self._others = compile_to_fit(step), others
        return self._fused[0]

    def restart(self, peak_rate: float) -> None:
        """Drop the optimizer's state, and keep the programs. `update` then has this peak learning rate."""
        self._state, self._peak_rate = None, np.float32(peak_rate)

    def update(self, batches: Batch, steps: int) -> Metrics:
        """Start several whole updates in one dispatch, and return without waiting for them. `Trainer` uses
        this fused program, `TrainStep.dispatch`, since it knows its batches beforehand."""
        assert self._fused, "compile_update comes first"
        given = (self._current_state(), self._others.weights(), batches, np.int32(steps), self._peak_rate)
        self.state, metrics = self._fused[1](*given)
        return metrics

    @property
    def state(self) -> TrainState:
        """As the last update left it. It is made only when needed, as a resumed run brings its own."""
        if self._state is None:
            step = self._fused[0] if self._fused else self._step()
            weights = self.model.trained
            with holding_ctrl_c():  # they are donated
                self.state = state = step.initial_state(weights, self._peak_rate)
            return state
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state, self.model.trained = state, state.weights  # the old ones were donated

    def _current_state(self) -> TrainState:
        """With any weights that the model was given since the last update."""
        state, weights = self.state, self.model.trained
        if jax.tree.map(jnp.shape, state.weights) != jax.tree.map(jnp.shape, weights):
            raise UserError(
                "Other training has added token rows to the model's adapter, so this optimizer's state no "
                "longer fits. Make a new Trainer or TrainingClient."
            )
        return replace(state, weights=weights)

    def _checked(self, examples: Iterable[Example]) -> list[Example]:
        given = list(examples) if isinstance(examples, Iterable) else None
        if given is None or not all(isinstance(one, Example) for one in given):
            raise UserError("Give a list of kithara_lite.Example, each Example(tokens, loss_mask).")
        decoder = self.model.as_decoder("A list of examples")
        context = decoder.network.spec.max_positions
        arrays = ({"": one.tokens, " ": one.loss_mask, **one.fields} for one in given)
        contents = (name.encode() + one[name].tobytes() for one in arrays for name in sorted(one))
        keys = (image.key.encode() for one in given for image in one.images)
        _check_hosts_agree(chain(contents, keys), "examples")
        for one in given:
            self.model.check_ids(one.tokens.min(), one.tokens.max())
            # A sampled answer may have any tokens. A mask that leaves no prompt doesn't say where it is.
            is_answer = (one.loss_mask > 0) & (one.loss_mask[1:2] == 0).all()
            decoder.check_images(np.where(is_answer, -1, one.tokens), one.images)
        if (longest := max(map(len, given), default=0)) > context:
            warn(f"An example has {longest:,} tokens, and the model was made for {context:,} at most.")
        self.model.move_to(self._mesh)  # a Trainer may have moved it
        return given

    def _program(self, loss: Any, examples: Sequence[Example]) -> tuple[AccumulatingStep, Any]:
        fields = tuple(sorted({name for one in examples for name in one.fields})) if loss else ()
        if uneven := [name for name in fields if any(name not in one.fields for one in examples)]:
            raise UserError(f"Only some of the examples have the field {uneven[0]}. Give it to all.")
        known_as = "" if loss is None else loss_fingerprint(loss, self._step(None, fields))
        key = (known_as, fields, *self._row_sizes(known_as, fields, examples))
        if key not in self._programs:
            if len(self._programs) == MOST_PROGRAMS:
                warn("The loss keeps changing, and so is compiled again. Give changing numbers as fields.")
                del self._programs[next(iter(self._programs))]
            self._programs[key] = compile_to_fit(self._step(loss, *key[1:]))
        return self._programs[key]

    def _row_sizes(self, loss: str, fields: tuple[str, ...], examples: Sequence[Example]) -> tuple[int, int]:
        """A row's length and its image tokens. The length is the shortest that is compiled and holds every
        example, else a power of two."""
        longest = max(map(len, examples), default=1)
        compiled = (key[2] for key in self._programs if key[:2] == (loss, fields) and key[2] >= longest)
        least = CPU_ROW if first_device(self.model.network.mesh).platform == "cpu" else ACCELERATOR_ROW
        length = min(compiled, default=max(least, 1 << (longest - 1).bit_length()))
        if not any(one.images for one in examples):
            return length, 0
        if self.model.as_decoder("Images").source.vision.trained != "all":
            return length, length  # unused room costs little, where it doesn't go through the tower
        needed = image_budget([[examples[n] for n in row] for row in pack(examples, length)])
        return length, 1 << (needed - 1).bit_length()

    def _micro_batches(
        self, examples: Sequence[Example], step: TrainStep
    ) -> Iterable[tuple[list[list[int]], dict[str, Any]]]:
        """Each as its rows' example numbers and as arrays [rows, seq]. Empty rows fill the last."""
        shape, features = step.shape, self.model.features
        packed = pack(examples, shape.row_length)
        for first in range(0, len(packed), shape.rows):
            rows = [*packed[first : first + shape.rows], *[[]] * shape.rows][: shape.rows]
            laid = [[examples[n] for n in row] for row in rows]
            batch = collate(laid, shape.row_length, None, shape.extra_fields, image_tokens=shape.image_tokens)
            yield rows, features.filled(batch) if features else batch

    def _step(
        self, loss: Any = None, fields: tuple[str, ...] = (), length: int = CPU_ROW, image_tokens: int = 0
    ) -> AccumulatingStep:
        network, at_once = self.model.network, self._settings.rows_at_once
        rows = at_once * row_shards(network.mesh)
        profile = BatchProfile(rows, at_once, length, length, length / 2, 0.5, None, fields, image_tokens)
        program = (
            profile.tuned(network),
            self._optimizer,
            SFT(loss),
            profile.shape(network.mesh).seen_by(network),
        )
        return AccumulatingStep(
            *program, seed=self._settings.seed, router_loss=router_weight("auto", network)
        )


def _check_hosts_agree(contents: Iterable[bytes], what: str) -> None:
    checksum = reduce(lambda so_far, part: zlib.crc32(part, so_far), contents, 0)
    if len(set(gather_from_hosts(checksum))) > 1:
        raise UserError(f"The hosts gave different {what}. Give every host all of them, in one order.")


def _on_devices(batch: dict[str, np.ndarray], step: TrainStep) -> Batch:
    return step.shape.place({name: array[None, None] for name, array in batch.items()})


def _zeros(step: TrainStep) -> Weights:
    like, _ = step.network.abstract_weights()
    return {name: jnp.zeros(one.shape, one.dtype, device=one.sharding) for name, one in like.items()}
