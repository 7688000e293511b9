"""LLM as a judge: a second model, on the mesh or behind an endpoint, gives each answer a verdict."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.config.evaluation_schema import JudgeConfig
from kithara_lite.config.schema import ModelConfig
from kithara_lite.console import say, warn
from kithara_lite.data.chat.template import ChatTemplate, find_template
from kithara_lite.data.example import images_of
from kithara_lite.data.prompts import Prompt
from kithara_lite.data.readers.cells import field_columns, fill
from kithara_lite.data.records import BrokenRecord, Conversation, column_key
from kithara_lite.errors import UserError
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights
from kithara_lite.models.precision import matmul_precision, not_finite
from kithara_lite.parallel.hosts import from_first_host
from kithara_lite.parallel.sharding import replicated, row_shards
from kithara_lite.scoring.answer import Reply, transcript, without_surrogates
from kithara_lite.scoring.scorers import JUDGE
from kithara_lite.scoring.verdicts import Endpoint, NoReply, Scale
from kithara_lite.scoring.watchdog import Oversight, call_watched
from kithara_lite.training.model import LanguageModel, Trainable
from kithara_lite.training.stopping import abandon_if_signalled, on_each_host

_WITH_EXPECTED = (
    "Question:\n{prompt}\n\nCorrect answer:\n{expected}\n\nA student's answer:\n{completion}\n\n"
    "Does the student's answer agree with the correct answer? Reply with Yes or No."
)
_WITHOUT_EXPECTED = (
    "Question:\n{prompt}\n\nA student's answer:\n{completion}\n\n"
    "Is the student's answer correct and helpful? Reply with Yes or No."
)
_NARROWEST, _TOKENS_AT_ONCE = 128, 512  # of a row, and on a device unless one text is longer
_LIKELY_ENOUGH = 0.1  # the mean probability of a verdict as a reply's start, under which the run warns

Verdict = float | str  # or why there is none


class Judge:
    """Every host makes the same calls, with the same answers. No weight is read until one is needed."""

    def __init__(self, settings: JudgeConfig, trained: Trainable) -> None:
        self._template, self._has_warned = settings.prompt, False
        self._scale = Scale.of(settings.scale, settings.prompt or _WITH_EXPECTED)
        self.model: Trainable | None = None
        if named := settings.on_mesh:
            self.model = trained.as_decoder("A judge").open_beside(ModelConfig(**named), sees=False)
            self._on_mesh = _VerdictScorer(self.model.as_decoder("A judge"), self._scale)
        else:
            self._endpoint = Endpoint(**settings.model_dump(exclude={"prompt", "scale", "quantize"}))
        is_known = self.model or self._scale.high is not None
        say(f"The judge {settings.model} answers {self._scale if is_known else 'yes, no or a number'}.")

    def load(self) -> None:
        """Read the weights now, before free memory is measured."""
        if self.model:
            jax.block_until_ready(self.model.frozen)

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuse rows that can't fill the judge's prompt, or be judged unseen, before any is answered."""
        for one in prompts:
            if self._template:
                self._question(one.answered("", [], False))
            elif images_of(one.ids) and not one.expected:
                raise UserError(
                    f"{one.place} has an image and no expected answer, and the judge sees no images, so it "
                    "couldn't tell whether an answer is correct. Add the answer to the row, or write a "
                    "judge.prompt that needs no image."
                )

    def judged(self, answers: Sequence[Reply]) -> list[Reply]:
        """The answers with their verdicts. Equal questions are asked once, and so get equal verdicts."""
        questions = from_first_host(lambda: list(map(self._question, answers)))
        distinct = list(dict.fromkeys(questions))
        found = self._on_mesh(distinct) if self.model else on_each_host(partial(self._ask, distinct))[0]
        by_question = dict(zip(distinct, found, strict=True))
        verdicts = [by_question[question] for question in questions]
        unread = [
            (one.place, why) for one, why in zip(answers, verdicts, strict=True) if isinstance(why, str)
        ]
        if unread and not self._has_warned:
            self._has_warned = True
            warn(
                f"The judge gave no verdict on {len(unread):,} of {len(answers):,} answers. Such answers are "
                f"left out, and counted as judge_unread. On {unread[0][0]}, {unread[0][1]}."
            )
        return [
            replace(one, verdict=None if isinstance(verdict, str) else verdict)
            for one, verdict in zip(answers, verdicts, strict=True)
        ]

    def _question(self, answer: Reply) -> str:
        """The template is filled in one pass, so braces in an answer or a row are only text."""
        template = self._template or (_WITH_EXPECTED if answer.expected else _WITHOUT_EXPECTED)
        turns = answer.messages or [answer.message]
        own = {
            "prompt": transcript(answer.prompt),
            "completion": transcript(turns),
            "expected": answer.expected,
        }
        values = {**answer.row, **{name: value for name, value in own.items() if value is not None}}
        by_key = {column_key(name): name for name in (*values, *own) if values.get(name) is not None}
        try:
            question = fill(template, values, field_columns(template, by_key, "judge.prompt"))
        except BrokenRecord as error:
            raise UserError(f"{answer.place}: {error}.") from None
        return without_surrogates(question)

    def _ask(self, questions: list[str], oversight: Oversight) -> list[Verdict]:
        """From the first host alone, so that the limit on requests is the run's."""
        if jax.process_index():
            return []

        def read(reply: str | NoReply) -> Verdict:
            if isinstance(reply, NoReply):
                return f"its request failed: {reply}"
            if (verdict := self._scale.read(reply)) is not None:
                return verdict
            return f"it replied {self._endpoint.quoted(reply)}" if reply else "its reply was empty or cut off"

        ask = partial(self._endpoint.replies, questions)
        return list(map(read, call_watched(ask, None, oversight, UserError("The judge took too long."))))


def open_judge(settings: JudgeConfig | None, trained: Trainable, *scorers: Sequence[str]) -> Judge | None:
    """The judge, if one of these lists of rewards or metrics names it."""
    if not any(JUDGE in entries for entries in scorers):
        return None
    if settings is None:
        raise UserError(
            'judge needs a model to ask. Set judge.model, or in Python pass judge={"model": NAME}.'
        )
    return Judge(settings, trained)


class _VerdictScorer:
    """A model on the mesh writes nothing. Its verdict is the mean of the scale, weighted by how likely its
    reply is to start with each value. That can always be read, and it ranks answers that greedy replies tie.
    """

    def __init__(self, model: LanguageModel, scale: Scale) -> None:
        self._model, self._scale, self._is_checked = model, scale, False
        tokenizer = model.text.tokenizer
        template = find_template(tokenizer, None) or find_template(tokenizer, "plain")
        self._chat = ChatTemplate(tokenizer, template, {"enable_thinking": False})
        self._values = {
            tuple(tokenizer.encode(lead + word, add_special_tokens=False)): value
            for word, value in scale.words().items()
            for lead in ("", " ")
        }
        # A verdict of several tokens takes a forward pass after each of its beginnings.
        self._beginnings = sorted({word[:end] for word in self._values for end in range(len(word))})
        self._ids = sorted({*itertools.chain(*self._values)})

    def __call__(self, questions: list[str]) -> list[Verdict]:
        asked = (Conversation([{"role": "user", "content": one}]) for one in questions)
        prompts = [self._chat.asking(one, lambda remark: None) for one in asked]
        room = self._model.network.spec.max_positions - max(map(len, self._beginnings))
        verdicts: list[Verdict] = [
            f"its prompt has {len(one):,} tokens, and its context holds {room:,}" for one in prompts
        ]
        if not (fitting := [number for number, one in enumerate(prompts) if len(one) <= room]):
            return verdicts
        log_probs = self._log_probs([prompts[number] for number in fitting])
        shares = np.exp(log_probs - log_probs.max(1, keepdims=True))
        words = list(self._values)
        for long in sorted(words, key=len, reverse=True):  # a reply that starts with 10 is no 1
            for short in filter(self._values.__contains__, (long[:end] for end in range(len(long)))):
                shares[:, words.index(short)] -= shares[:, words.index(long)]
        shares = shares.clip(0)
        for number, mean in zip(fitting, shares @ list(self._values.values()) / shares.sum(1), strict=True):
            verdicts[number] = float(mean)
        likelihood = np.mean(shares.sum(1) * np.exp(log_probs.max(1)))
        if likelihood < _LIKELY_ENOUGH and not self._is_checked:
            warn(
                f"The judge would start only {likelihood:.1%} of its replies with {self._scale}, so its "
                "verdicts may mean little. Have judge.prompt ask for the verdict alone, or set judge.scale."
            )
        self._is_checked = True
        return verdicts

    def _log_probs(self, prompts: list[list[int]]) -> np.ndarray:
        """[prompts, verdicts]: of a reply that starts with each."""
        texts = [[*prompt, *beginning] for prompt in prompts for beginning in self._beginnings]
        after = self._next_tokens(texts).reshape(len(prompts), len(self._beginnings), -1)

        def of(word: tuple[int, ...]) -> np.ndarray:
            steps = ((self._beginnings.index(word[:n]), self._ids.index(one)) for n, one in enumerate(word))
            return np.sum([after[:, beginning, token] for beginning, token in steps], axis=0)

        return np.stack(list(map(of, self._values)), axis=1)

    def _next_tokens(self, texts: list[list[int]]) -> np.ndarray:
        """[texts, the verdicts' ids]: the log-probability of each after a text. A row holds one text."""
        engine, decoder = self._model.engine(), self._model.network
        found = np.zeros((len(texts), len(self._ids)))
        waiting = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
        while waiting:
            abandon_if_signalled()
            width = max(_NARROWEST, 1 << (len(texts[waiting[0]]) - 1).bit_length())
            rows = row_shards(decoder.mesh) * max(1, _TOKENS_AT_ONCE // width)
            taken, waiting = waiting[:rows], waiting[rows:]
            tokens, lengths = np.zeros((rows, width), np.int32), np.ones(rows, np.int32)
            for row, number in enumerate(taken):
                lengths[row] = len(texts[number])
                tokens[row, : lengths[row]] = texts[number]
            scores = last_log_probs(decoder, engine.weights, tokens, lengths, np.array(self._ids))
            found[taken] = np.asarray(scores)[: len(taken)]
        if not np.isfinite(found).all():
            raise UserError(f"The judge is at fault. {not_finite('logits', decoder, engine.weights)}")
        return found


@partial(jax.jit, static_argnums=0)
def last_log_probs(decoder: Decoder, weights: Weights, tokens: Array, lengths: Array, ids: Array) -> Array:
    """tokens [rows, seq] and lengths [rows] -> [rows, ids]: log-probabilities after each row's last token."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    is_text = positions < lengths[:, None]
    batch = {"tokens": tokens, "positions": positions * is_text, "segments": is_text.astype(jnp.int32)}
    with matmul_precision(decoder.precision, decoder.mesh):
        predicted = decoder.predict(weights, batch)
        last = jnp.take_along_axis(predicted.hidden, lengths[:, None, None] - 1, axis=1)[:, 0]
        log_probs = jax.nn.log_softmax(predicted.head.logits(last, predicted.table))
    return jax.lax.with_sharding_constraint(log_probs[:, ids], replicated(decoder.mesh))
