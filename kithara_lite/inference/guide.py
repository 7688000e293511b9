"""Constrained decoding on the host: llguidance follows each answer, and masks its next token."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from kithara_lite.data.prompts import prompt_end
from kithara_lite.data.tokenizer import decode
from kithara_lite.errors import UserError
from kithara_lite.inference.constraint import Constraint
from kithara_lite.scoring.answer import OPENING_TOKENS, after_closing, open_reasoning

_LEADS = (" ", "\n", "\n\n")  # what models write between a prompt, or their reasoning, and an answer
_MARK_TOKENS = 32  # enough for any mark that ends reasoning, at a byte a token


@dataclass
class Cursor:
    """How far one answer has come."""

    matcher: LLMatcher
    reasoning: list[int] | None  # its tokens, while it is open
    may_reason: bool  # the next token may open it


class Guide:
    """A constraint over one tokenizer's tokens. Every host makes the same masks."""

    def __init__(
        self, constraint: Constraint, tokenizer: Any, vocab_size: int, stop_ids: Collection[int]
    ) -> None:
        self.constraint, self._tokenizer, stops = constraint, tokenizer, tuple(sorted(stop_ids))
        if constraint.is_auto and not constraint.choices:
            raise UserError("choices is auto, but this model wasn't trained with that. List the choices.")
        if not stops or not set(stops) <= tokenizer.added_tokens_decoder.keys():
            raise UserError(
                f"{constraint.key} ends answers with the model's own stop tokens, not with {list(stops)}. "
                "Leave out any stop ids of your own."
            )
        size = max(vocab_size, len(tokenizer))
        self._tokens, self._width = _vocabulary(tokenizer, size, stops), -(-size // 32)
        special = [one.content for one in tokenizer.added_tokens_decoder.values() if one.special]
        for choice in constraint.choices or ():
            spelled = self._tokens.decode_bytes(self._tokens.tokenize_str(choice))
            if spelled != choice.encode() or any(one in choice for one in special):
                raise UserError(f"decoding.choices has {choice!r:.100}, which ordinary tokens can't spell.")
        exact = LLMatcher(self._tokens, constraint.grammar(), log_level=0)
        # White space that the constraint itself allows at the start is part of the answer.
        self._leads = [one for one in _LEADS if not self._can_take(exact, one[0])]
        self._first = LLMatcher(self._tokens, constraint.grammar(self._leads), log_level=0)
        added = tokenizer.get_added_vocab()
        self._openings = [added[mark] for mark in OPENING_TOKENS if mark in added]
        self._opening_bits, self._free_bits = self._bits(self._openings), ~self._bits(stops)
        for matcher in (exact, self._first):  # this shows a constraint that nothing matches
            self.masks({0: Cursor(matcher, None, False)}, 1)

    def begin(self, prompt: Sequence[int]) -> Cursor:
        """A thinking model reasons first: its prompt opens that, or its first token in a chat's turn may."""
        matcher, end = self._first.deep_copy(), prompt_end(list(prompt), self._tokenizer)
        if open_reasoning(end):
            return Cursor(matcher, None if self.constraint.skips_reasoning else [], False)
        is_turn = any(map(self._tokens.is_special_token, prompt[1:][-6:]))
        rest = after_closing(end)
        return Cursor(matcher, None, is_turn and (rest is None or bool(rest.strip())))

    def masks(self, cursors: Mapping[int, Cursor], rows: int) -> np.ndarray:
        """[rows, vocab / 32] of int32, with a bit for each token that a row may take next."""
        masks = np.full((rows, self._width), -1, np.int32)
        if held := [(one.matcher, row) for row, one in cursors.items() if one.reasoning is None]:
            fill_next_token_bitmask_par(_threads(), held, masks)
        for row, one in cursors.items():
            if one.matcher.is_error():  # its mask would end the answer as though that were whole
                cause = one.matcher.get_error().partition("\n")[0]
                cause = "no text matches it" if cause.startswith("NoExtension") else cause[:300]
                raise UserError(f"{self.constraint.key} can't be followed: {cause}.")
            if one.reasoning is not None:  # it may not stop before it has answered
                masks[row] = self._free_bits
            elif one.may_reason:
                masks[row] |= self._opening_bits
        return masks

    def advance(self, cursor: Cursor, token: int) -> None:
        if cursor.reasoning is not None:
            cursor.reasoning.append(token)
            if not re.search(rb"[>\]]", self._tokens.decode_bytes([token])):  # every mark ends in one
                return
            rest = after_closing(decode(self._tokenizer, cursor.reasoning[-_MARK_TOKENS:]))
            # The token that ends the mark may go on. If that is no start of an answer, reasoning stays open.
            if rest is not None and self._can_take(cursor.matcher, rest.lstrip()):
                cursor.matcher.consume_tokens(self._tokens.greedy_tokenize(rest.lstrip()))
                cursor.reasoning = None
        elif cursor.may_reason and token in self._openings:
            cursor.reasoning = [token]
        else:
            cursor.matcher.consume_token(token)
        cursor.may_reason = False

    def without_lead(self, text: str) -> str:
        """An answer as the constraint spells it, without the white space that was allowed before it."""
        return re.sub(f"^({'|'.join(reversed(self._leads))})", "", text)

    def _can_take(self, matcher: LLMatcher, text: str) -> bool:
        ids = self._tokens.greedy_tokenize(text)
        return matcher.validate_tokens(ids) == len(ids)

    def _bits(self, ids: Sequence[int]) -> np.ndarray:
        return np.packbits(np.isin(np.arange(32 * self._width), ids), bitorder="little").view(np.int32)


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, size: int, stop_ids: tuple[int, ...]) -> LLTokenizer:
    """It takes about a second to build. Rows of the embedding that have no token are never allowed."""
    described = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    if (decoder := described["decoder"] or {}).get("type") == "Metaspace":  # as llguidance knows it
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        described["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    try:
        return LLTokenizer(json.dumps(described), size, list(stop_ids))
    except ValueError as error:
        raise UserError(f"Constrained decoding can't read this model's tokenizer: {error}") from None


@cache
def _threads() -> LLExecutor:
    return LLExecutor()
