"""Distillation (Hinton et al., 2015), on the data's answers or the student's own (Agarwal et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kithara_lite.config.methods import DistillConfig
from kithara_lite.data.batches.rollouts import RolloutConfig, answer_example
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.example import Example
from kithara_lite.data.shapes import Task
from kithara_lite.data.tokenizer import check_shared_tokenizer
from kithara_lite.errors import UserError
from kithara_lite.models.decoder import at_temperature, divergence
from kithara_lite.models.network import Batch
from kithara_lite.training.feed import BatchSource
from kithara_lite.training.objective import Forward, Objective, Sums
from kithara_lite.training.rollouts import Rollout, Rollouts
from kithara_lite.training.rows import Rows
from kithara_lite.training.trainable import Trainable


@dataclass(frozen=True)
class Distill(Objective):
    settings: DistillConfig
    frozen_models: Mapping[str, Any] = field(default_factory=dict)
    student: Any = None
    keeps_own_stops: bool = True  # but in a stored run that began by learning the teacher's stop tokens

    def sums(self, model: Forward, batch: Batch) -> Sums:
        teacher, student = (
            at_temperature(one, self.settings.temperature)
            for one in (model.frozen_model("teacher", batch), model(batch))
        )
        stops = (one._stop_ids() for one in (self.student, self.frozen_models["teacher"]))
        return {"loss": divergence(student, teacher, self.settings.divergence, *stops)}

    @property
    def data(self) -> Task:  # type: ignore[override]
        return "prompts" if self.settings.on_policy else "sft"

    @property
    def rollout(self) -> RolloutConfig | None:
        settings = self.settings
        return RolloutConfig(settings.max_new_tokens, settings.temperature) if settings.on_policy else None

    def check(self, dataset: Dataset) -> None:
        theirs, used = self.frozen_models["teacher"].tokenizer, dataset.store.token_ids
        check_shared_tokenizer(dataset.tokenizer, theirs, "distill.teacher", used)

    def adapt(self, model: Trainable) -> None:
        if not self.keeps_own_stops:
            self.student._learn_stops_of(self.frozen_models["teacher"])

    def batches(self, rows: Rows) -> BatchSource:
        teacher = self.frozen_models["teacher"]
        teacher.frozen  # noqa: B018 - it is loaded before the cache is sized from the free memory
        return _OwnAnswers(rows, teacher._network.spec.vocab_size) if self.rollout else rows

    def for_run(self, model: Trainable, stored: Mapping[str, Any]) -> Self:
        student, named = (
            model._as_decoder("Distillation"),
            self.settings.model_dump(include={"revision", "adapter", "quantize"}),
        )
        if self.frozen_models and any(named.values()):
            raise UserError("The teacher is a Model already. Give its revision, adapter or quantize there.")
        teacher = self.frozen_models.get("teacher") or student._another(name=self.settings.teacher, **named)
        keeps = not stored or bool(stored.get("train.keeps_own_stops"))
        return replace(self, frozen_models={"teacher": teacher}, student=student, keeps_own_stops=keeps)

    def identity(self) -> dict[str, Any]:
        """The teacher is known by its weights, wherever it lies."""
        settings = self.settings.model_dump(exclude={"teacher", "revision", "adapter", "quantize"})
        identity = super().identity() | {f"distill.{key}": value for key, value in settings.items()}
        return identity | {"train.keeps_own_stops": self.keeps_own_stops or None}


class _OwnAnswers(Rollouts):
    def __init__(self, rows: Rows, teacher_vocab: int) -> None:
        super().__init__(rows)
        self._teacher_vocab = teacher_vocab

    def _examples(self, rollouts: list[Rollout]) -> list[Example]:
        """An answer ends at an id of the student's padding, which the teacher can't read."""

        def readable(ids: list[int]) -> list[int]:
            return next((ids[: n + 1] for n, token in enumerate(ids) if token >= self._teacher_vocab), ids)

        return [answer_example(one.prompt.ids, readable(one.token_ids), {}) for one in rollouts]


OBJECTIVE = Distill
