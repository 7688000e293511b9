"""The model's own answers to held-out prompts: a few samples for the report, and task metrics over all."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from kithara_lite.config.evaluation_schema import UNCONSTRAINED, EvaluationConfig
from kithara_lite.config.schema import ReportConfig
from kithara_lite.console import warn
from kithara_lite.data.datasets import Dataset, evenly
from kithara_lite.data.example import images_of
from kithara_lite.data.prompt_dataset import PromptDataset
from kithara_lite.data.prompts import Prompt
from kithara_lite.data.readers.image_files import thumbnail
from kithara_lite.data.shapes import EXPECTED_FROM
from kithara_lite.data.tokenizer import decode
from kithara_lite.errors import UserError
from kithara_lite.inference.prompts import TextCodec, within_context
from kithara_lite.inference.requests import Decoding, Load, Request, Response
from kithara_lite.parallel.hosts import failing_together
from kithara_lite.reporting.events import Sample
from kithara_lite.reporting.progress import counted
from kithara_lite.reporting.records import STDERR, Record
from kithara_lite.scoring.answer import Reply, after_reasoning
from kithara_lite.scoring.built_in import OVER_LABELS, labels
from kithara_lite.scoring.calling import Caller
from kithara_lite.scoring.scorers import JUDGE, Scorer, compared_texts, load_scorers
from kithara_lite.scoring.watchdog import Oversight
from kithara_lite.training.episodes import Episode, Player
from kithara_lite.training.judge import Judge
from kithara_lite.training.model import Trainable
from kithara_lite.training.stopping import abandon_if_signalled, on_each_host

_RESAMPLES = 1000
_SPARE_TOKENS = 4
_FREE_ANSWER_TOKENS = 256


def greedy_answers(
    model: Trainable, dataset: Dataset, prompts: Sequence[list[int]], limits: Sequence[int], is_held: bool
) -> Iterator[tuple[str, Response]]:
    """Answer each prompt, and yield the text without its stop token beside the engine's response.
    `is_held` applies the model's constraint, if it has one."""
    decoder = model.as_decoder("Answering")
    stops, codec = decoder.text.stop_ids + dataset.stop_token_ids, decoder.text.codec(dataset.tokenizer)
    requests = map(Request, range(len(prompts)), prompts, limits)
    guide = decoder.text.guide(codec, stops) if is_held else None
    answers = decoder.engine().stream(
        requests, Decoding(stops, between_calls=abandon_if_signalled, guide=guide)
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        yield codec.decode(prompt, [one for one in answer.token_ids if one not in stops], True, False), answer


@contextmanager
def greedy_episodes(
    model: Trainable, dataset: Dataset, prompts: Sequence[Prompt], most: int
) -> Iterator[tuple[list[Episode], TextCodec]]:
    """An episode of up to `most` tokens for each prompt. Their environments are open in the block."""
    assert dataset.toolbox
    decoder = model.as_decoder("Answering")
    engine, context = decoder.engine(), decoder.network.spec.max_positions
    with Player(dataset.toolbox, dataset.prompt_encoder) as player:
        groups = player.begin(prompts)
        for [one] in groups:
            one.limit = within_context(one.prompt.ids, most, context, f"{one.prompt.place}: its prompt")
        if groups:
            load = Load.of(Request(0, one.prompt.ids, one.limit) for [one] in groups)
            stops = decoder.text.stop_ids + dataset.stop_token_ids
            player.play(
                groups, engine, Decoding(stops, between_calls=abandon_if_signalled), engine.shape_for(load)
            )
        yield [one for [one] in groups], decoder.text.codec(dataset.tokenizer)


def thumbnails_of(ids: object) -> list[str]:
    """A prompt's images, small, as `data:` addresses."""
    return [thumbnail(image.file()) for image in images_of(ids)]


class Samples:
    """A few held-out prompts, to answer before and after training."""

    def __init__(self, model: Trainable, dataset: Dataset, config: ReportConfig) -> None:
        self._model, self._dataset, self._most_tokens = model, dataset, config.sample_tokens
        self._pairs = dataset.prompts(config.samples) if config.samples else []

    def answers(self) -> list[str]:
        prompts, dataset = [prompt for prompt, _ in self._pairs], self._dataset
        most, is_usual = self._most_tokens, self._most_tokens == ReportConfig().sample_tokens
        if dataset.toolbox:
            chosen = evenly(dataset.read_prompts(), len(prompts))
            most = dataset.toolbox.max_new_tokens if is_usual else most
            with greedy_episodes(self._model, dataset, chosen, most) as (episodes, codec):
                return [one.text(codec, skip_special_tokens=False) for one in episodes]
        if is_usual:
            most = self._model.as_decoder("Answering").text.token_limit(most)
        answers = greedy_answers(self._model, self._dataset, prompts, [most] * len(prompts), is_held=True)
        return [text for text, _ in answers]

    def compared_with(self, before: list[str]) -> list[Sample]:
        """`before` is dropped if a resumed run has another number of samples, and so other prompts."""
        earlier = before if len(before) == len(self._pairs) else [None] * len(self._pairs)
        abridged = processor.abridged if (processor := self._dataset.processor) else str
        return [
            Sample(
                abridged(self._dataset.tokenizer.decode(prompt)), expected, first, last, thumbnails_of(prompt)
            )
            for (prompt, expected), first, last in zip(self._pairs, earlier, self.answers(), strict=True)
        ]


class TaskMetrics:
    """Each call answers every prompt greedily. `predictions` then has a record for each answer.

    A model with a constraint answers twice, and its free answers are scored as `NAME_unconstrained`.
    """

    def __init__(
        self, model: Trainable, dataset: Dataset, settings: EvaluationConfig, judge: Judge | None
    ) -> None:
        self._decoder = model.as_decoder("A task metric")
        self._model, self._dataset, self._prompts = model, dataset, _as_trained(dataset)
        with failing_together():
            self._scorers = load_scorers(settings.metrics, "evaluation.metrics")
        self.names = {scorer.name for scorer in self._scorers}
        self._check_prompts()
        self._judge = judge if JUDGE in settings.metrics else None
        if self._judge:
            self._judge.check(self._prompts)
        self._is_auto = settings.max_new_tokens == "auto"
        self._most = self._enough_tokens() if settings.max_new_tokens == "auto" else settings.max_new_tokens
        self._limits(is_held=False)  # refuses a prompt that leaves no room
        self.predictions: list[Record] = []

    def __call__(self, step: int = 0, last_step: int = 0, with_bar: bool = False) -> dict[str, Any]:
        figures, _ = self._answer(True, step, last_step, with_bar)
        if self._decoder.text.constraint and self._scorers and not self._dataset.toolbox:
            free, predictions = self._answer(False, step, last_step, with_bar)
            for name in (scorer.name for scorer in self._scorers):
                figures |= {name + UNCONSTRAINED + ending: free[name + ending] for ending in ("", STDERR)}
            for held, one in zip(self.predictions, predictions, strict=True):
                held["text" + UNCONSTRAINED] = one["text"]
        return figures

    def _limits(self, is_held: bool) -> list[int]:
        most = self._decoder.text.token_limit(self._most) if is_held and self._is_auto else self._most
        context = self._decoder.network.spec.max_positions
        return [within_context(one.ids, most, context, f"{one.place}: its prompt") for one in self._prompts]

    def _answer(
        self, is_held: bool, step: int, last_step: int, with_bar: bool
    ) -> tuple[Record, list[Record]]:
        if self._dataset.toolbox:
            with greedy_episodes(self._model, self._dataset, self._prompts, self._most) as (episodes, codec):
                replies = [one.reply(codec) for one in episodes]
                return self._scored(replies, [one.notes() for one in episodes], is_held, step, last_step)
        ids = [one.ids for one in self._prompts]
        written = greedy_answers(self._model, self._dataset, ids, self._limits(is_held), is_held)
        written = counted(written, "Answering", len(self._prompts)) if with_bar else written
        answers, notes = [], list[Record]()
        for prompt, (text, answer) in zip(self._prompts, written, strict=True):
            answers.append(prompt.answered(text, answer.token_ids, answer.finish_reason == "length"))
            notes.append({"finish_reason": answer.finish_reason})
        return self._scored(answers, notes, is_held, step, last_step)

    def _scored(
        self, answers: list[Reply], notes: list[Record], is_held: bool, step: int, last_step: int
    ) -> tuple[Record, list[Record]]:
        predictions: list[Record] = [
            {"index": index, "place": one.place, "prompt": one.prompt, "expected": one.expected}
            | {"text": one.text, **notes[index]}
            for index, one in enumerate(answers)
        ]
        for prediction, prompt in zip(predictions, self._prompts, strict=True):
            if images := images_of(prompt.ids):
                prediction["image_keys"] = [image.key for image in images]
        if is_held:  # before they are scored, so that a metric that fails loses no answer
            self.predictions = predictions
        answers = self._judge.judged(answers) if self._judge else answers

        def score(oversight: Oversight) -> Any:
            """On one host, since a function may cost money, or give each host another value."""
            caller = Caller(step=step, last_step=last_step, oversight=oversight)
            return None if jax.process_index() else self._score(answers, caller)

        figures, columns = on_each_host(score)[0]
        for number, prediction in enumerate(predictions):
            prediction |= {name: column[number] for name, column in columns.items()}
        return figures, predictions

    def remarks(self, predictions: Sequence[Record]) -> list[str]:
        """Lines for the user on what the metrics leave out, such as answers that were cut off."""
        count, lines = len(predictions), []
        if cut := sum(one["finish_reason"] == "length" for one in predictions):
            lines.append(
                f"Answers cut off at {max(self._limits(is_held=True)):,} tokens: {cut:,} of {count:,}. "
                "evaluation.max_new_tokens sets the limit."
            )
        for scorer in self._scorers:
            if left_out := sum(one[scorer.name] is None for one in predictions):
                is_judge = scorer.is_built_in and scorer.name == JUDGE
                which = "Answers with no verdict" if is_judge else f"Rows that {scorer.name} doesn't apply to"
                lines.append(f"{which}: {left_out:,} of {count:,}.")
        said = Counter(remark for one in self._prompts for remark in one.remarks if EXPECTED_FROM in remark)
        return lines + [f"{remark}: {rows:,} of {count:,}." for remark, rows in said.items()]

    def _score(self, answers: Sequence[Reply], caller: Caller) -> tuple[Record, Record]:
        [scores] = caller.score(self._scorers, [answers])
        figures: Record = {}
        for scorer in self._scorers:
            figure, error = summarise(scorer, answers, scores.values[scorer.name])
            figures |= {scorer.name: figure, scorer.name + STDERR: error}
            if figure is None:
                warn(f"The metric {scorer.name} gave None for every answer, so it has no value.")
        if self._judge:
            figures["judge_unread"] = sum(one.verdict is None for one in answers)
        figures |= {f"logged_{name}": sum(values) / len(values) for name, values in scores.logged.items()}
        extras = json.loads(json.dumps(scores.extras, default=str), parse_constant=lambda _: None)
        return figures, scores.values | {f"logged_{name}": column for name, column in extras.items()}

    def _check_prompts(self) -> None:
        if not self._prompts:
            raise UserError("Task metrics need prompts to answer, and the held-out data is plain text.")
        for scorer in self._scorers:
            if not any(scorer.applies_to(prompt.expected) for prompt in self._prompts):
                raise UserError(
                    f"The metric {scorer.name} applies to no held-out row: none has an expected answer of "
                    f"its kind. The first is {self._prompts[0].expected!r:.100} ({self._prompts[0].place})."
                )

    def _enough_tokens(self) -> int:
        """`max_new_tokens: auto`. For metrics of equality, an answer longer than any expected one is lost."""
        if self._dataset.toolbox:
            return self._dataset.toolbox.max_new_tokens
        expected = [prompt.expected or "" for prompt in self._prompts]
        lengths = map(len, self._dataset.tokenizer(expected, add_special_tokens=False)["input_ids"])
        longest = max(int(self._dataset.column("trained").max()), *lengths)
        needs_equality = [
            one.is_built_in and one.name in ("exact_match", *OVER_LABELS) for one in self._scorers
        ]
        if needs_equality and all(needs_equality):
            return longest + _SPARE_TOKENS
        return max(_FREE_ANSWER_TOKENS, 2 * longest)


def _as_trained(dataset: Dataset) -> list[Prompt]:
    """No answer is expected with its stop token, or to close reasoning that its training leaves open."""
    if dataset.stream:
        raise UserError("Held-out data can't be streamed: an evaluation has to reach its end.")
    prompts, eos = dataset.read_prompts(), dataset.tokenizer.eos_token
    for number, (prompt, (ids, trained)) in enumerate(zip(prompts, dataset.prompts(), strict=False)):
        if (expected := (prompt.expected or "").rstrip()).endswith(eos):
            prompt = prompt._replace(expected=expected.removesuffix(eos))
        if prompt.form.opening and not isinstance(dataset, PromptDataset):
            # From the trained span's start, as it may begin before the opening, or after a closing.
            whole = decode(dataset.tokenizer, ids[len(prompt.ids) - 1 :]) + trained
            stays_open = not after_reasoning(prompt.form.opening + whole)
            prompt = prompt._replace(form=replace(prompt.form, may_stay_open=stays_open))
        prompts[number] = prompt
    return prompts


def summarise(
    scorer: Scorer, answers: Sequence[Reply], values: Sequence[float | None]
) -> tuple[float | None, float | None]:
    """The metric over the answers that it applies to, and its standard error if there are at least two."""
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return None, None
    if scorer.is_built_in and scorer.name == "macro_f1":
        scored = (one for one, value in zip(answers, values, strict=True) if value is not None)
        figure, error = _macro_f1([labels(*compared_texts(one)) for one in scored])
    else:
        figure, error = float(known.mean()), float(known.std() / np.sqrt(max(1, len(known) - 1)))
    return figure, error if len(known) > 1 else None


def _macro_f1(pairs: Sequence[tuple[str, str]]) -> tuple[float, float]:
    """Macro F1 over the expected labels, so a made-up label is no class, with a bootstrap standard error."""
    numbers = {label: number for number, label in enumerate(sorted({wanted for _, wanted in pairs}))}
    cells = sorted(
        Counter((numbers.get(given, len(numbers)), numbers[wanted]) for given, wanted in pairs).items()
    )
    (given, wanted), counts = np.array([cell for cell, _ in cells]).T, np.array([count for _, count in cells])

    def figure(counts: np.ndarray) -> float:
        said, due, right = (
            np.bincount(label, weights, len(numbers) + 1)
            for label, weights in ((given, counts), (wanted, counts), (wanted, counts * (given == wanted)))
        )
        return float(np.mean(2 * right[due > 0] / (said + due)[due > 0]))

    random = np.random.default_rng(0)
    again = [figure(random.multinomial(len(pairs), counts / len(pairs))) for _ in range(_RESAMPLES)]
    return figure(counts), float(np.std(again, ddof=1))
