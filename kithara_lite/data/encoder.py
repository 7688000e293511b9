"""Tokenise rows into examples, and cut, split or drop those that are longer than a row."""

import dataclasses
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kithara_lite.data.chat.messages import images_in
from kithara_lite.data.chat.template import ChatTemplate, Template
from kithara_lite.data.example import Example, Image, lacks_images
from kithara_lite.data.image_processor import ImageProcessor
from kithara_lite.data.processors import processor_of
from kithara_lite.data.readers.image_files import ImageFinder, is_at_hand
from kithara_lite.data.records import (
    BadRow,
    BrokenRecord,
    Completion,
    Content,
    Conversation,
    Document,
    Dropped,
    Note,
    Notes,
    RawRow,
    WrongColumns,
    kept_token,
)
from kithara_lite.data.shapes import Shaper
from kithara_lite.data.tokenizer import Piece, PieceTokenizer
from kithara_lite.errors import UserError

# Raise this whenever the same input would give other tokens, so that old caches aren't used.
_VERSION = 9
_BATCH_RECORDS, _BATCH_CHARACTERS, _BATCH_IMAGES = 2000, 2_000_000, 16  # rows may hold their images' bytes
_ROWS_LOOKED_AT = 100  # of a source, for images in a column that isn't read
_KEYED_CHARACTERS = 100_000  # of a prompt, to compare it with others
SKIPPED = "Broken rows skipped"
PROMPT_TOO_LONG = "Rows dropped because the prompt alone fills data.seq_len ({})"
OWN_TEMPLATES = (
    "A source of another shape takes its own templates, in place of data.prompt and data.completion:\n"
    '  train:\n    - {path: a.csv, prompt: "{question}", completion: " {label}"}\n    - b.jsonl'
)
_IMAGES_TOO_LONG = (
    "Rows dropped because the images and the prompt fill data.seq_len ({}). model.processor can shrink images"
)
BLIND = (
    "it has an image, and this model reads only text. Use one that sees, such as "
    "HuggingFaceTB/SmolVLM-256M-Instruct"
)
KINDS = ("plain text", "prompt and completion", "chat", "token ids", "token ids with a prompt")
TEXT, COMPLETION, CHAT, TOKENS, PROMPTED_TOKENS = range(5)
WITHOUT_PROMPT = (TEXT, TOKENS)

_Made = TypeVar("_Made")


class Encoded(NamedTuple):
    """An example, and what the store's index says of it."""

    example: Example
    source: int
    prompt_key: int  # equal for prompts that differ only in case and spacing
    kind: int  # an index into KINDS
    record: RawRow | None = None  # what it was made from, which isn't stored


class _Draft(NamedTuple):
    """An example that is still text. Pieces alternate between context and trained, and start with context."""

    pieces: list[Piece]
    weights: list[float]  # of each piece, in the loss
    kind: int
    needs_eos: bool
    fields: Mapping[str, float]
    images: tuple[Image, ...] = ()


@dataclasses.dataclass
class Encoder:
    tokenizer: Any
    shapers: list[Shaper]  # one for each source
    template: Template | None
    template_variables: Mapping[str, Any]
    seq_len: int
    skip_broken: bool
    split_text_at: int | None = None  # default: seq_len
    finder: ImageFinder = dataclasses.field(default_factory=ImageFinder)

    def __post_init__(self) -> None:
        self.processor = processor_of(self.tokenizer)
        self._pieces = PieceTokenizer(self.tokenizer)
        self._eos, self.eos_id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
        # An instruction-tuned model often keeps its base's EOS as one of the other two.
        self._reserved = list(filter(None, (self._eos, self.tokenizer.pad_token, self.tokenizer.unk_token)))
        self._field_names: list[str] | None = None  # the first Example's, which the rest must have too
        if self.eos_id is None:
            raise UserError(
                "The tokenizer has no eos_token to end answers. Set one in tokenizer_config.json."
            )

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template, self.template_variables)

    def digest(self) -> str:
        """A hash of everything but the rows that decides the tokens."""
        settings = [_VERSION, [one.settings() for one in self.shapers], self.seq_len, self.skip_broken]
        settings.append(self.split_text_at)
        if self.processor:
            settings += [self.processor.has_settings and self.processor.digest, self.processor.config]
        tokens = [self._pieces.digest(), self.tokenizer.bos_token, self._eos]
        text = json.dumps(
            [settings, tokens, self.template, self.template_variables], sort_keys=True, default=str
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def encode(self, records: Iterable[RawRow], notes: Notes) -> Iterator[list[Encoded]]:
        """Batches of examples, in the rows' order. A preference pair is two neighbours."""
        batch, size, images = [], 0, 0
        for record, drafts, _ in self.usable(records, notes, self._drafts):
            batch.append((record, drafts))
            for one in drafts:
                size += len(one) if isinstance(one, Example) else sum(map(len, itertools.chain(*one.pieces)))
                images += len(one.images)
            if len(batch) == _BATCH_RECORDS or size > _BATCH_CHARACTERS or images >= _BATCH_IMAGES:
                yield self._tokenise(batch, notes)
                batch, size, images = [], 0, 0
        yield self._tokenise(batch, notes)

    def usable(
        self, records: Iterable[RawRow], notes: Notes, make: Callable[[RawRow, Note], _Made]
    ) -> Iterator[tuple[RawRow, _Made, list[str]]]:
        """Each row, what `make` makes of it, and its remarks. Bad rows are refused, or skipped and noted."""
        given = Counter[int]()  # rows, by their source
        for record in records:
            remarks: list[str] = []
            self._refuse_unread_images(record, is_early=given[record.source] < _ROWS_LOOKED_AT)
            try:
                made = make(record, remarks.append)
            except Dropped as reason:
                notes.add(f"Rows dropped because {reason}", record.place)
            except BrokenRecord as error:
                if not self.skip_broken:
                    raise self._refusal(record, error, given[record.source] > 0) from None
                notes.add(SKIPPED, f"{record.place}: {error}")
            else:
                given[record.source] += 1
                notes.add_remarks(remarks, record.place)
                yield record, made, remarks

    def _refuse_unread_images(self, record: RawRow, is_early: bool) -> None:
        """Without its image a row still has a prompt and an answer, so nothing else would show the loss.
        A column of no usual name is looked for in a source's first rows alone, to keep text quick."""
        shaper, row = self.shapers[record.source], record.row
        or_text = "To use the text alone, set data.images=false."
        if not self.processor:
            if (column := shaper.image_column(row)) is not None and is_at_hand(row[column], record.folder):
                raise BadRow(f"{record.place}: {BLIND}. {or_text}")
        elif is_early and shaper.images is not False and shaper.task != "text" and isinstance(row, Mapping):
            usual = shaper.image_column(row)
            for column in () if shaper.image_count(row) else row:
                if column != usual and is_at_hand(row[column], record.folder):
                    raise BadRow(
                        f"{record.place}: its column {column} has an image, which the model wouldn't be "
                        f"shown. Set data.images={column}. {or_text}"
                    )

    def check_tokenised(self, example: Example) -> None:
        """A data set stores images by their files, which a row of token ids doesn't name."""
        if example.images:
            raise BrokenRecord(
                "an Example with images is for TrainingClient. Give a data set rows that name them"
            )
        if self.processor and lacks_images(example.tokens, (), self.processor.token_id):
            raise BrokenRecord(
                "its token ids have an image's placeholders, and token ids bring no image. Give the row's "
                "text or messages, with its images"
            )

    def _refusal(self, record: RawRow, error: BrokenRecord, source_works: bool) -> UserError:
        if isinstance(error, WrongColumns) and not source_works:
            return UserError(f"{record.place}: {error}" + f"\n{OWN_TEMPLATES}" * (len(self.shapers) > 1))
        advice = "To leave out rows that can't be used, set data.skip_broken=true."
        return BadRow(f"{record.place}: {error}\n{advice}")

    def _drafts(self, record: RawRow, note: Note) -> list[_Draft | Example]:
        contents, fields = self.shapers[record.source].read(record.row, note)
        drafts = [self._draft(content, fields, record.folder, note) for content in contents]
        if len(drafts) == 2 and drafts[0] == drafts[1]:
            note("Pairs whose chosen and rejected are the same, and teach nothing")
        if len(drafts) == 2 and any({*one.weights} - {0, 1} for one in drafts if isinstance(one, _Draft)):
            raise BrokenRecord("a pair is compared by whole answers, so a message's weight must be 1 or 0")
        names = sorted(drafts[0].fields)
        self._field_names = names if self._field_names is None else self._field_names
        if names != self._field_names:
            raise BrokenRecord(f"it has the fields {names}, and the first example has {self._field_names}")
        return drafts

    def _draft(
        self, content: Content, fields: Mapping[str, float], folder: str, note: Note
    ) -> _Draft | Example:
        if isinstance(content, Example):
            self.check_tokenised(content)
            if not content.loss_mask.any():
                raise Dropped("no token is trained")
            return content
        if isinstance(content, Document):
            if not content.text.strip() and not content.before:
                raise Dropped("the text is empty")
            pieces = self._plain_pieces(Completion(content.before, content.text), content.ends, note)
            draft = _Draft(pieces, [0, 1], TEXT, content.ends, fields)
        elif isinstance(content, Completion):
            if content.completion.strip() in ("", self._eos):
                raise Dropped("an answer is empty")
            if not content.prompt.strip():
                note("Rows whose prompt is empty")
            content, images = with_images(content, self.processor, self.finder, folder, note)
            draft = _Draft(self._plain_pieces(content, True, note), [0, 1], COMPLETION, True, fields, images)
        else:
            content, images = with_images(content, self.processor, self.finder, folder, note)
            draft = _Draft(*self.chat.pieces(content, note), CHAT, False, fields, images)
        check_unicode("".join(itertools.chain(*draft.pieces)))
        return draft

    def _plain_pieces(self, text: Completion, needs_eos: bool, note: Note) -> list[Piece]:
        context, trained, files = text
        if needs_eos and trained.rstrip().endswith(self._eos):
            trained = trained.rstrip().removesuffix(self._eos)
        for token in self._reserved:  # such text is often rendered beforehand, so they are meant
            if token in context or token in trained:
                note(kept_token(token))
        if self.processor:
            return [self.processor.plain(context, files), self.processor.plain(trained)]
        return [[context], [trained]]

    def _tokenise(self, batch: list[tuple[RawRow, list[_Draft | Example]]], notes: Notes) -> list[Encoded]:
        texts = [draft for _, drafts in batch for draft in drafts if isinstance(draft, _Draft)]
        # Only plain text is kept whole, so the rest needn't be tokenised far past the end of a row.
        limits = [None if draft.kind == TEXT else 2 * self.seq_len for draft in texts]
        ids = iter(self._pieces.encode([draft.pieces for draft in texts], limits))
        encoded: list[Encoded] = []
        for record, drafts in batch:
            whole = [
                _as_given(one, record) if isinstance(one, Example) else self._joined(one, next(ids), record)
                for one in drafts
            ]
            fit = self._split if whole[0].kind == TEXT else self._cut
            encoded += fit(whole, record, notes)
        return encoded

    def _joined(self, draft: _Draft, pieces: list[list[int]], record: RawRow) -> Encoded:
        """The pieces' ids as one example, with BOS and EOS."""
        opening = self._pieces.opening
        if draft.kind != CHAT and opening:  # a chat template writes its own BOS
            first = 0 if pieces[0] else 1
            if pieces[first][: len(opening)] == opening:
                pieces[first] = pieces[first][len(opening) :]
            pieces[0] = opening + (pieces[0] if draft.kind == COMPLETION else [])
        if draft.needs_eos:
            pieces[1].append(self.eos_id)
        tokens = np.fromiter(itertools.chain(*pieces), np.int32)
        mask = np.array(draft.weights, np.float32).repeat(list(map(len, pieces)))
        mask[:1] = 0
        fields = {name: np.full(len(tokens), value, np.float32) for name, value in draft.fields.items()}
        prompt = draft.pieces[1:] if draft.kind == TEXT else draft.pieces[: len(pieces) // 2 * 2 - 1]
        key = prompt_key("".join(itertools.chain(*prompt)), draft.images)
        example = Example.unchecked(tokens, mask, fields, draft.images)
        return Encoded(example, record.source, key, draft.kind, record)

    def _cut(self, whole: list[Encoded], record: RawRow, notes: Notes) -> list[Encoded]:
        """A row's example, or its pair, within `seq_len`. Nothing, if no trained token would be left."""
        if all(len(one.example) <= self.seq_len for one in whole):
            return whole
        if not all(one.example.loss_mask[: self.seq_len].any() for one in whole):
            reason = _IMAGES_TOO_LONG if whole[0].example.images else PROMPT_TOO_LONG
            notes.add(reason.format(self.seq_len), record.place)
            return []
        if any(one.example.loss_mask[self.seq_len :].any() for one in whole):
            notes.add(f"Rows cut at data.seq_len ({self.seq_len}), losing their end", record.place)
        return [one._replace(example=_within(one.example, self.seq_len)) for one in whole]

    def _split(self, whole: list[Encoded], record: RawRow, notes: Notes) -> list[Encoded]:
        """Plain text, in parts. Each opens with BOS or the token before it, so no prediction is lost."""
        longest = min(self.split_text_at or self.seq_len, self.seq_len)
        text, opening = whole[0].example, self._pieces.opening[: longest - 1]
        if len(text) <= longest:
            return whole
        notes.add("Texts split into several examples, with nothing lost", record.place)
        room, parts = longest - max(1, len(opening)), []
        for start in range(text.loss_mask.argmax(), len(text), room):
            lead = np.arange(len(opening)) if opening else [start - 1]
            part = text.part(np.concatenate([lead, np.arange(start, min(start + room, len(text)))]))
            part.loss_mask[0] = 0
            parts.append(Encoded(part, record.source, _key(part.tokens[len(lead) :].tobytes()), TEXT))
        return parts


def with_images(
    content: Completion | Conversation,
    processor: ImageProcessor | None,
    finder: ImageFinder,
    folder: str,
    note: Note,
) -> tuple[Any, tuple[Image, ...]]:
    """The content with a checked `ImageFile` for each image that it names or holds, and those as a model
    takes them."""
    if not (given := images_in(content)):
        return content, ()
    if not processor:
        raise BrokenRecord(BLIND)
    files = [finder.find(one, folder, note) for one in given]
    images, rest = tuple(processor.image(file, note) for file in files), iter(files)
    if isinstance(content, Completion):
        return content._replace(images=files), images
    messages = [
        one | {"images": [next(rest) for _ in one["images"]]} if "images" in one else one
        for one in content.messages
    ]
    return content._replace(messages=messages), images


def _within(example: Example, length: int) -> Example:
    """Its first `length` tokens. With images it ends at a trained token, which is never inside one."""
    if not example.images or len(example) <= length:
        return example.part(slice(length))
    cut = example.part(slice(np.flatnonzero(example.loss_mask[:length])[-1] + 1))
    cut.images = images_within(cut.tokens, cut.images)
    return cut


def images_within(ids: np.ndarray, images: tuple[Image, ...]) -> tuple[Image, ...]:
    """Those of an example's images whose placeholders are all in `ids`, its first tokens."""
    there = np.count_nonzero(ids == images[0].token_id) if images else 0
    return images[: np.searchsorted(np.cumsum([one.tokens for one in images]), there, side="right")]


def _as_given(example: Example, record: RawRow) -> Encoded:
    """Tokens that the user made. Their prompt is whatever comes before the last trained span."""
    start = example.trained_spans()[-1][0]
    prompt, kind = (example.tokens[:start], PROMPTED_TOKENS) if start > 1 else (example.tokens, TOKENS)
    return Encoded(example, record.source, _key(prompt.tobytes()), kind, record)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise BrokenRecord(
            f"its text isn't valid Unicode at {near!a}. Save the file as UTF-8, or set data.encoding"
        ) from None


def prompt_key(text: str, images: Iterable[Image] = ()) -> int:
    return _key(
        " ".join([*text[:_KEYED_CHARACTERS].casefold().split(), *(one.key for one in images)]).encode()
    )


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
