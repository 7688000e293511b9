"""Load a tokenizer, and tokenise text in pieces whose edges no token crosses."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

from kithara_lite.errors import UserError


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


def choose_tokenizer(tokenizer: Any, handle: str | None) -> Any:
    """Kithara's pair of arguments, of which one is given."""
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
        """Text that puts the tokenizer in the state that `before` leaves it in, and merges with nothing."""
        for token in self._special_by_ending.get(before[-2:], ()):
            if before.endswith(token):
                return token
        return self._neutral_anchor if before else ""

    def encode(self, sequences: list[list[str]]) -> list[list[list[int]]]:
        """The ids of each piece of each sequence."""
        anchored = [
            (self._anchor(before), piece)
            for pieces in sequences
            for before, piece in zip(["", *pieces], pieces, strict=False)
        ]
        anchors = list({anchor for anchor, _ in anchored})
        anchor_ids = dict(zip(anchors, self._encode(anchors), strict=True))
        results = self._encode([anchor + piece for anchor, piece in anchored])
        for index, (anchor, piece) in enumerate(anchored):
            if lead := anchor_ids[anchor]:
                apart = results[index][: len(lead)] == lead
                results[index] = results[index][len(lead) :] if apart else self._encode([piece])[0]
        remaining = iter(results)
        return [[next(remaining) for _ in pieces] for pieces in sequences]
