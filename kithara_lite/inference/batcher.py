"""Continuous batching: which text has which row. Every host runs it alike, on the same numbers."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from kithara_lite.data.batches.collator import Row, collate
from kithara_lite.data.example import Example
from kithara_lite.inference import programs
from kithara_lite.inference.layout import PACKED_PROMPTS, Shape, with_layers_apart
from kithara_lite.inference.requests import Answer, Decoding, Request
from kithara_lite.models.blocks.state import Packed
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights
from kithara_lite.models.precision import not_finite
from kithara_lite.parallel.sharding import row_shards

LOOK_AHEAD = 64  # prompts that a prefill passes over, in search of some that fill the end of its rows
HALVING_STEPS = 24  # that must be left, for fewer rows to repay compiling their program
STEPS_BETWEEN_CHECKS = 8  # of `stops_after`, which runs on the host


@dataclass
class _Text:
    request: Request
    sample: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)


_Group = list[_Text]  # texts that are equal so far, and so are prefilled once


class Batcher:
    """For one stream of requests. `watch` is shown an answer's tokens each time that it gains one."""

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        shape: Shape,
        decoding: Decoding,
        watch: Callable[[list[int]], None] | None = None,
    ) -> None:
        self._program: tuple[Any, ...] = (decoder, shape.paging)
        self._prefilling = replace(decoder, distinct_positions=shape.distinct), shape.paging
        self._weights, self._shape, self._decoding, self._watch = weights, shape, decoding, watch
        self._decode_weights = with_layers_apart(decoder, weights)
        self._replicas, self._switches = row_shards(decoder.mesh), decoder.spec.rope_switches
        self._most_samples = min(PACKED_PROMPTS, shape.rows // self._replicas)
        is_stop = np.isin(np.arange(decoder.spec.vocab_size), list(decoding.stop_ids))
        seed, step = (np.uint32(number % 2**32) for number in (decoding.seed, decoding.step))
        self._rules: Any = programs.Rules(is_stop, decoding.sampling, seed, step, decoding.processors)  # type: ignore[arg-type]
        self._steps = 1 if watch else STEPS_BETWEEN_CHECKS if decoding.stops_after else programs.MOST_STEPS
        self._state: Any = decoder.abstract_state(shape.rows, shape.paging)
        self._rows: list[_Text | None] = [None] * shape.rows
        self._waiting: deque[_Group] = deque()

    def answers(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """In the requests' order. No more are read ahead than could be started at once."""
        self._state = programs.empty_state(*self._program, len(self._rows))
        groups, unsent = self._groups(requests), deque[_Text]()
        while True:
            while len(self._waiting) <= len(self._rows) and (group := next(groups, None)):
                self._waiting.append(group)
                unsent.extend(group)
            if not unsent:
                break
            while self._waiting and self._prefill():
                self._decoding.between_calls()
            self._decode()
            self._decoding.between_calls()
            while unsent and (reason := unsent[0].finish_reason):
                text = unsent.popleft()
                yield Answer(text.request.index, text.sample, text.tokens, text.log_probs, reason)

    def compile_the_rest(self) -> None:
        """After `answers`: whatever another stream of this shape could need."""
        while self._can_halve():
            self._decode()

    def lower(self, name: str) -> jax.stages.Lowered:
        """The program "prefill" or "decode", as this batcher calls it. The weights may be abstract."""
        if name == "prefill":
            batch = collate([[]] * self._replicas, self._shape.width, self._shape.distinct)
            packed: Any = np.zeros((3, self._replicas, self._most_samples), np.int32)
            return programs.prefill.lower(
                *self._prefilling, self._weights, self._state, batch, Packed(*packed)
            )
        rows: Any = np.zeros((len(programs.Rows._fields), len(self._rows)), np.int32)
        rest = programs.Rows(*rows), self._rules, np.int32(1), np.int32(0), self._texts()
        return programs.decode.lower(*self._program, self._decode_weights, self._state, *rest)

    def _groups(self, requests: Iterable[Request]) -> Iterator[_Group]:
        for request in requests:
            length, shape = len(request.prompt), self._shape
            widest = shape.distinct or shape.width
            if not (0 < length <= widest and 0 < request.limit <= shape.paging.slots - length):
                raise ValueError(f"{length} tokens and {request.limit} new ones don't fit {shape}.")
            for first in range(0, len(request.samples), self._most_samples):
                yield [_Text(request, one) for one in request.samples[first : first + self._most_samples]]

    def _prefill(self) -> bool:
        """Start the first waiting texts, in one packed row a replica, unless that would be mostly padding."""
        size = len(self._rows) // self._replicas
        free = [
            [place for place in range(size) if self._rows[replica * size + place] is None]
            for replica in range(self._replicas)
        ]
        could_wait = 8 * sum(map(len, free)) < len(self._rows)
        rows = [Row(self._shape.width, self._shape.distinct) for _ in free]
        packed: Any = np.zeros((3, len(free), self._most_samples), np.int32)
        entries, started, taken = [0] * len(free), {}, []
        for number, group in enumerate(self._waiting):
            prompt = Example([*group[0].request.prompt, *group[0].tokens])
            with_rows = [replica for replica, places in enumerate(free) if len(places) >= len(group)]
            with_room = (
                replica
                for replica in sorted(with_rows, key=lambda replica: -len(free[replica]))
                if entries[replica] + len(group) <= self._most_samples and rows[replica].has_room(prompt)
            )
            if (replica := next(with_room, -1)) < 0:
                if not with_rows and could_wait:
                    return False
                if not with_rows or number - len(taken) == LOOK_AHEAD:
                    break
                continue
            taken.append(number)
            rows[replica].add(prompt)
            for text in group:
                place = free[replica].pop(0)
                packed[:, replica, entries[replica]] = rows[replica].end - 1, len(prompt), place
                started[replica * size + place] = text
                entries[replica] += 1
        for row, text in started.items():
            self._rows[row] = text
        for number in reversed(taken):
            del self._waiting[number]
        if taken:
            batch = collate([row.examples for row in rows], self._shape.width, self._shape.distinct)
            self._state = programs.prefill(
                *self._prefilling, self._weights, self._state, batch, Packed(*packed)
            )
        return bool(taken)

    def _decode(self) -> None:
        """Until there is room for waiting texts, or the rows can be halved."""
        if self._can_halve():
            kept = sorted(range(len(self._rows)), key=lambda row: self._rows[row] is None)
            kept = kept[: len(kept) // 2]
            self._state = programs.only_rows(*self._program, self._state, np.array(kept, np.int32))
            self._rows = [self._rows[row] for row in kept]
        live = {row: text for row, text in enumerate(self._rows) if text}
        rows: Any = np.zeros((len(programs.Rows._fields), len(self._rows)), np.int32)
        for row, text in live.items():
            rows[:, row] = text.length, self._wanted(text), text.request.index, text.sample, len(text.tokens)
        if self._waiting:
            few = len(live) - max(1, len(self._rows) // 32)
        else:
            few = len(self._rows) // 2 if self._halving_pays() else 0
        until = np.int32(self._steps), np.int32(max(few, 0))
        self._state, results = programs.decode(
            *self._program,
            self._decode_weights,
            self._state,
            programs.Rows(*rows),
            self._rules,
            *until,
            self._texts(),
        )
        tokens, log_probs, counts = (one.T.tolist() for one in jax.device_get(results))
        for row, text in live.items():
            is_spent = counts[row] == self._wanted(text)
            self._extend(text, tokens[row][: counts[row]], log_probs[row])
            if text.finish_reason or is_spent:
                self._rows[row] = None
            if is_spent and not text.finish_reason:
                self._waiting.appendleft([text])

    def _texts(self) -> Any:
        """Each row's tokens so far, if a repetition penalty needs them."""
        if self._decoding.processors.repetition_penalty is None:
            return None
        texts = np.full((len(self._rows), self._shape.paging.slots), len(self._rules.is_stop), np.int32)
        for row, text in zip(texts, self._rows, strict=True):
            if text:
                row[: text.length] = [*text.request.prompt, *text.tokens]
        return texts

    def _can_halve(self) -> bool:
        return 2 * self._rows.count(None) >= len(self._rows) and self._halving_pays() and not self._waiting

    def _halving_pays(self) -> bool:
        left = max((self._wanted(text) for text in self._rows if text), default=HALVING_STEPS)
        return len(self._rows) > self._shape.fewest_rows and left >= HALVING_STEPS

    def _wanted(self, text: _Text) -> int:
        """A text that passes LongRoPE's short length changes from its start, so it waits for a prefill."""
        to_switches = (one + 1 - text.length for one in self._switches if text.length <= one)
        return min([text.request.limit - len(text.tokens), *to_switches])

    def _extend(self, text: _Text, tokens: list[int], log_probs: list[float]) -> None:
        stops_after = self._decoding.stops_after
        for token, log_prob in zip(tokens, log_probs, strict=False):
            if not math.isfinite(log_prob):  # one logit of NaN or infinity makes it so, whatever the token
                raise not_finite("logits", self._program[0], self._weights)
            text.tokens.append(token)
            text.log_probs.append(log_prob)
            if self._watch:
                self._watch(text.tokens)
            if self._rules.is_stop[token] or (stops_after and stops_after(text.tokens)):
                text.finish_reason = "stop"
                return
        if len(text.tokens) == text.request.limit:
            text.finish_reason = "length"
