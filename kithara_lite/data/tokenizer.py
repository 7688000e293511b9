"""Load a tokenizer, and tokenise text in pieces whose edges no token crosses."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kithara_lite.errors import UserError

_PASSAGE = 250_000  # characters
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")

Piece = list[str]  # text, in fragments that are tokenised apart


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """A transformers tokenizer from a folder or a hub id."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would advise installing torch
    from transformers import AutoTokenizer

    handle = os.path.expanduser(os.fspath(name).removeprefix("hf://"))
    try:
        return AutoTokenizer.from_pretrained(handle, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions for a damaged file
        raise UserError(
            f"Can't load a tokenizer from {name}: {str(error).strip().partition(chr(10))[0]}\n"
            "Give a folder that has tokenizer.json, or a hub id. A gated model needs `hf auth login`."
        ) from error


def check_shared_tokenizer(ours: Any, theirs: Any, key: str, used: Iterable[int] = ()) -> None:
    """Refuse two tokenizers whose vocabularies differ. Added tokens may differ, unless they are `used`."""
    spare = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder} - {*used}
    mine, other = ({number: text for text, number in one.get_vocab().items()} for one in (ours, theirs))
    for number in sorted({*mine, *other} - spare):
        if mine.get(number) != other.get(number):
            raise UserError(
                f"{key} has another tokenizer. Token {number} is {other.get(number)!r} there, and "
                f"{mine.get(number)!r} in the model that is trained. Choose one of that model's family."
            )


def choose_tokenizer(tokenizer: Any, handle: str | None) -> Any:
    """The tokenizer that a data set was given, either as an object or by name."""
    if (tokenizer is None) == (handle is None):
        raise UserError("Pass either tokenizer or tokenizer_handle, such as the model's hub id.")
    tokenizer = tokenizer if handle is None else handle
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"The tokenizer is a {type(tokenizer).__name__}. Pass a transformers tokenizer that has a "
            "tokenizer.json, such as model.tokenizer, or its hub id as tokenizer_handle."
        )
    return tokenizer


def opening_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before a text: its BOS, or nothing."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    dressed = tokenizer.encode("a")
    return dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []


def decode(tokenizer: Any, token_ids: Sequence[int]) -> str:
    return tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def decode_span(tokenizer: Any, token_ids: Any, start: int, end: int) -> str:
    """The text of `token_ids[start:end]`. Decoded alone, it could lose the space that it starts with."""
    lead = max(0, start - 4)
    before, both = (decode(tokenizer, token_ids[lead:stop].tolist()) for stop in (start, end))
    return (
        both[len(before) :] if both.startswith(before) else decode(tokenizer, token_ids[start:end].tolist())
    )


class PieceTokenizer:
    """Tokenises a prompt as generation will see it, and the answer as what follows it.

    Tokenised as one string, "Colour: " and "red" would share the token " red".
    """

    def __init__(self, tokenizer: Any) -> None:
        self.opening = opening_ids(tokenizer)  # these calls also clear any padding and truncation
        self._backend = tokenizer.backend_tokenizer
        self._special_by_ending: dict[str, list[str]] = {}
        for token in tokenizer.added_tokens_decoder.values():
            if token.special:
                self._special_by_ending.setdefault(token.content[-2:], []).append(token.content)
        # SentencePiece models put a space before each text, which a continuation must not get.
        word, newline, both = self._encode(["a", "\n", "\na"])
        self._neutral_anchor = "" if newline + word == both else "\n"

    def digest(self) -> str:
        return hashlib.sha256(f"{self.opening}{self._backend.to_str()}".encode()).hexdigest()

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # The library spreads a batch over all the cores.
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _anchor(self, before: str) -> str:
        """A short stand-in for `before`: what follows it gets the same ids, and never merges with it."""
        for token in self._special_by_ending.get(before[-2:], ()):
            if before.endswith(token):
                return token
        return self._neutral_anchor if before else ""

    def encode(
        self, sequences: list[list[Piece]], limits: Sequence[int | None] = ()
    ) -> list[list[list[int]]]:
        """The ids of each piece of each sequence. Past its limit of tokens, a long one's ids mean nothing."""
        is_short = [sum(map(len, itertools.chain(*pieces))) <= _PASSAGE for pieces in sequences]
        short = (list(itertools.chain(*pieces)) for pieces in itertools.compress(sequences, is_short))
        ids = iter(self._encode_after([pair for texts in short for pair in itertools.pairwise(["", *texts])]))
        return [
            [[token for _ in piece for token in next(ids)] for piece in pieces]
            if in_bulk
            else self._encode_long(pieces, limit)
            for pieces, in_bulk, limit in itertools.zip_longest(sequences, is_short, limits)
        ]

    def _encode_long(self, pieces: list[Piece], limit: int | None) -> list[list[int]]:
        """Tokenise a passage at a time, as the library needs over 100 bytes of memory a character."""
        results: list[list[int]] = [[] for _ in pieces]
        before, count = "", 0
        for ids, piece in zip(results, pieces, strict=True):
            for passage in (one for text in piece for one in _passages(text, limit is not None)):
                if limit is not None and count > limit:
                    ids.append(0)  # stands for the rest of the piece, so that the caller sees what it cuts
                    break
                [more] = self._encode_after([(before, passage)])
                ids += more
                before, count = passage, count + len(more)
        return results

    def _encode_after(self, pairs: list[tuple[str, str]]) -> list[list[int]]:
        """The ids of each text, given the text before it."""
        anchored = [(self._anchor(before), text) for before, text in pairs]
        anchors = list({anchor for anchor, _ in anchored})
        anchor_ids = dict(zip(anchors, self._encode(anchors), strict=True))
        results = self._encode([anchor + text for anchor, text in anchored])
        for index, (anchor, text) in enumerate(anchored):
            if lead := anchor_ids[anchor]:
                apart = results[index][: len(lead)] == lead
                results[index] = results[index][len(lead) :] if apart else self._encode([text])[0]
        return results


def _passages(text: str, may_cut_words: bool) -> Iterator[str]:
    """Cut a long text into passages, between two words, where no token reaches across."""
    start = 0
    while len(text) - start > _PASSAGE:
        reach = start + 2 * _PASSAGE if may_cut_words else len(text)
        gap = _BETWEEN_WORDS.search(text, start + _PASSAGE, reach)
        if (end := gap.start() if gap else reach) >= len(text):
            break
        yield text[start:end]
        start = end
    yield text[start:]
