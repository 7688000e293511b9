"""Episodes: the model takes turns with its tools, until it answers or a limit is reached.

A history is never rendered again, since templates rewrite earlier turns. The tokens of each result are
appended to those that were sampled, and the engine goes on from the episode's cache.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax

from kithara_lite.data.chat.tool_calls import ToolFormat, Turn
from kithara_lite.data.prompts import Prompt, PromptEncoder, prompt_end
from kithara_lite.data.records import BrokenRecord, Message
from kithara_lite.errors import UserError
from kithara_lite.inference.batcher import Batcher
from kithara_lite.inference.engine import Engine
from kithara_lite.inference.layout import Shape
from kithara_lite.inference.prompts import TextCodec
from kithara_lite.inference.requests import Decoding, Request, Response
from kithara_lite.parallel.hosts import from_first_host, gather_from_hosts
from kithara_lite.reporting.records import Record
from kithara_lite.scoring.answer import Reply, open_reasoning
from kithara_lite.scoring.tools import Session, Toolbox, ToolRunner
from kithara_lite.training.feed import SourceFailure
from kithara_lite.training.stopping import abandon_if_signalled

COUNTS = ("turns", "tool_calls", "tool_failures")
_CUT = "... [cut]"
_CHARACTERS_A_TOKEN = 32  # more than text has on average, so a longer output needn't be tokenised whole


@dataclass
class Episode:
    prompt: Prompt  # with what the environment's `reset` added
    session: Session
    limit: int = 0  # of the tokens that follow the prompt, results included
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # 0 for a result's tokens
    mask: list[int] = field(default_factory=list)  # 1 where the model wrote the token
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    finish_reason: str | None = None  # stop, length or max_turns
    response: Response | None = None  # the latest turn, which fills while it is being written

    @property
    def room(self) -> int:
        return self.limit - len(self.token_ids)

    def add(self, token_ids: list[int], log_probs: list[float] | None, messages: list[Message]) -> None:
        """A turn of the model's, or without log-probabilities the results of its calls."""
        self.token_ids += token_ids
        self.log_probs += [0.0] * len(token_ids) if log_probs is None else log_probs
        self.mask += [int(log_probs is not None)] * len(token_ids)
        self.messages += messages

    def notes(self) -> Record:
        return {name: getattr(self, name) for name in ("messages", *COUNTS, "finish_reason")}

    def text(self, codec: TextCodec, skip_special_tokens: bool = True) -> str:
        """All that followed the prompt."""
        said = self.token_ids[: -1 if self.finish_reason == "stop" else None]
        return codec.decode(self.prompt.ids, said, True, skip_special_tokens)

    def reply(self, codec: TextCodec) -> Reply:
        """For scoring. Its text is that of the last turn, which is the episode's answer."""
        assert self.response
        ids, form = self.response.token_ids, self.prompt.form
        before = self.prompt.ids + self.token_ids[: -len(ids)]
        if self.turns > 1:
            form = replace(form, opening=open_reasoning(prompt_end(before, codec.tokenizer())))
        text = codec.decode(before, ids[:-1] if self.response.finish_reason == "stop" else ids, True, False)
        return replace(
            self.prompt.answered(text, self.token_ids, self.finish_reason == "length"),
            form=form,
            messages=self.messages,
            environment=self.session.environment,
            environment_reward=self.session.reward,
        )


class Player:
    """Plays episodes, whose environments stay open until its `with` block ends.

    Every host makes the same calls. The first alone runs the tools, and tells the others what has come back.
    """

    def __init__(self, toolbox: Toolbox, encoder: PromptEncoder) -> None:
        self._toolbox, self._encoder, self._form = toolbox, encoder, ToolFormat(encoder)
        self._runner, self._is_first_host = ToolRunner(toolbox), jax.process_index() == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.__exit__(*exception)

    def begin(self, prompts: Sequence[Prompt], samples: int = 1) -> list[list[Episode]]:
        """Each prompt's episodes, with their environments reset. The caller then sets their limits."""
        groups = [[Episode(one, self._runner.session()) for _ in range(samples)] for one in prompts]
        if self._toolbox.environment:
            episodes = list(itertools.chain(*groups))
            said = self._for_each(
                episodes, lambda one: one.session.reset(one.prompt.columns, one.prompt.place)
            )
            observed = functools.cache(lambda index, text: self._with_observation(prompts[index], text))
            for number, (one, text) in enumerate(zip(episodes, said, strict=True)):
                one.prompt = observed(number // samples, text) if text else one.prompt
        return groups

    def play(
        self,
        groups: list[list[Episode]],
        engine: Engine,
        decoding: Decoding,
        shape: Shape,
        after_each_token: Callable[[], None] | None = None,
    ) -> None:
        """Play to their ends. While an episode waits for its tools, the others go on."""
        decoding = replace(decoding, stop_ids=(*decoding.stop_ids, *self._form.stop_ids))
        batcher = engine.start(decoding, shape)
        _submit(groups, batcher)
        writing = sum(map(len, groups))
        waiting: dict[tuple[int, int], tuple[Turn, Future | None]] = {}
        while writing or waiting:
            ended = batcher.step(1) if after_each_token else batcher.step()
            if after_each_token and writing:
                after_each_token()
            writing -= len(ended)
            for response in ended:
                one = groups[response.index][response.sample]
                turn = self._take_turn(one, response)
                if one.finish_reason:
                    batcher.release(response)
                else:
                    waiting[response.index, response.sample] = turn, self._start_calls(one, turn)
            for place, results in self._arrived(waiting, is_patient=bool(ended) or not writing):
                one, (turn, _) = groups[place[0]][place[1]], waiting.pop((place[0], place[1]))
                assert one.response
                if ids := self._take_results(one, turn, results):
                    one.response, writing = batcher.resume(one.response, ids, one.room), writing + 1
                else:
                    batcher.release(one.response)

    def score(self, groups: list[list[Episode]]) -> None:
        """Ask each environment for its reward, if it has one to give."""
        if self._toolbox.has_reward:
            self._for_each(list(itertools.chain(*groups)), lambda one: one.session.score(one.prompt.place))

    def _with_observation(self, prompt: Prompt, text: str) -> Prompt:
        """As in TRL, the text is appended to the prompt's last message."""

        def appended(messages: list[Message]) -> list[Message]:
            return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]

        shown = prompt.prompt + text if isinstance(prompt.prompt, str) else appended(prompt.prompt)
        try:
            asked = prompt.conversation._replace(messages=appended(prompt.conversation.messages))
            return self._encoder.asked_as(prompt._replace(prompt=shown), asked, lambda remark: None)
        except BrokenRecord as error:
            raise SourceFailure(f"{prompt.place}: with the text that reset gave, {error}.") from None

    def _take_turn(self, one: Episode, response: Response) -> Turn:
        is_cut_off, before = response.finish_reason == "length", one.prompt.ids + one.token_ids
        turn = self._form.read(one.prompt.conversation, before, response.token_ids, is_cut_off=is_cut_off)
        one.add(response.token_ids, response.log_probs, [turn.message])
        one.turns += 1
        if not turn.calls:
            one.finish_reason = response.finish_reason
        elif one.turns == self._toolbox.max_turns:
            one.finish_reason = "max_turns"
        elif one.room < 2:  # for a result and a token after it
            one.finish_reason = "length"
        return turn

    def _start_calls(self, one: Episode, turn: Turn) -> Future | None:
        most = _CHARACTERS_A_TOKEN * one.room
        return self._runner.start(one.session.answer, turn.calls, most) if self._is_first_host else None

    def _arrived(self, waiting: dict[Any, tuple[Turn, Future | None]], is_patient: bool) -> list[Any]:
        """The places and results of the episodes whose calls have ended, alike on every host."""
        if not waiting:
            return []
        abandon_if_signalled()
        started = {place: future for place, (_, future) in waiting.items() if future}
        self._runner.wait(started.values(), is_patient)
        return gather_from_hosts([(place, one.result()) for place, one in started.items() if one.done()])[0]

    def _take_results(self, one: Episode, turn: Turn, results: list[Any]) -> list[int]:
        """Add them to the episode, and return their tokens. If it has no room for them, it ends.

        Outputs that don't fit are cut to about half of the room, so that the model has the rest.
        """
        outputs, size = [text for text, _ in results], _CHARACTERS_A_TOKEN * one.room
        while True:
            shown = [text if len(text) < max(size, len(_CUT)) else text[:size] + _CUT for text in outputs]
            messages, ids = self._form.answer(one.prompt.conversation, turn, shown)
            if not size or len(ids) < (one.room if shown == outputs else one.room / 2):
                break
            size = min(size, max(map(len, outputs))) // 2
        fits = len(ids) < one.room
        one.tool_calls += len(results)
        for (text, has_failed), kept in zip(results, shown, strict=True):
            one.tool_failures += has_failed or (fits and kept != text)
        if not fits:
            one.finish_reason = "length"
            return []
        one.add(ids, None, messages)
        return ids

    def _for_each(self, episodes: list[Episode], work: Callable[[Episode], Any]) -> list[Any]:
        """Its JSON result for each episode. They are all worked out at once."""
        started = [self._runner.start(work, one) for one in episodes if self._is_first_host]
        while not gather_from_hosts(self._runner.wait(started))[0]:
            abandon_if_signalled()
        try:
            return from_first_host(lambda: [one.result() for one in started])
        except UserError as error:  # the weights are sound, so a run saves them
            raise SourceFailure(str(error)) from error


def _submit(groups: list[list[Episode]], batcher: Batcher) -> None:
    """Episodes with the same prompt are one request, and so share its prefill."""
    for index, group in enumerate(groups):
        first = 0
        for (ids, limit), alike in itertools.groupby(group, lambda one: (one.prompt.ids, one.limit)):
            episodes = list(alike)
            samples, first = range(first, first + len(episodes)), first + len(episodes)
            responses = batcher.submit(Request(index, ids, limit, samples, keep=True))
            for one, response in zip(episodes, responses, strict=True):
                one.response = response
