"""Turn records into sequences of token ids, each token marked as trained or not."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from kithara_lite.data.chat.template import ChatTemplate, Template
from kithara_lite.data.records import (
    UNUSED,
    BadRow,
    BrokenRecord,
    Completion,
    Dropped,
    Example,
    Note,
    Notes,
    Record,
    Text,
    WrongColumns,
    kept_token,
)
from kithara_lite.data.shapes import Shaper
from kithara_lite.data.tokenizer import Piece, PieceTokenizer
from kithara_lite.errors import UserError

# Raise this whenever the same input would give other tokens, so that old caches aren't used.
_VERSION = 6
_BATCH_RECORDS, _BATCH_CHARACTERS = 2000, 2_000_000
_MOST_NOTES = 50  # past this many, unused keys are counted together
_KEYED_CHARACTERS = 100_000  # of a prompt, to compare it with others
SKIPPED = "Broken rows skipped"
OWN_TEMPLATES = (
    "A source of another shape takes its own templates, in place of data.prompt and data.completion:\n"
    '  train:\n    - {path: a.csv, prompt: "{question}", completion: " {label}"}\n    - b.jsonl'
)


class Sequence(NamedTuple):
    token_ids: list[int]
    runs: list[int]  # the lengths of its runs: context, trained, context, trained, ...
    source: int
    prompt_key: int  # equal for prompts that differ only in case and spacing
    kind: int  # an index into KINDS
    record: Record | None = None  # what it was made from, which isn't stored


KINDS = ("plain text", "prompt and completion", "chat")
TEXT, COMPLETION, CHAT = range(3)


class _Draft(NamedTuple):
    """An example as text. Pieces alternate between context and trained, and start with context."""

    pieces: list[Piece]
    kind: int
    needs_eos: bool


@dataclasses.dataclass
class Encoder:
    tokenizer: Any
    shapers: list[Shaper]  # one for each source
    template: Template | None
    template_variables: Mapping[str, Any]
    seq_len: int
    skip_broken: bool
    split_text_at: int | None = None  # default: seq_len

    def __post_init__(self) -> None:
        self._pieces = PieceTokenizer(self.tokenizer)
        self._eos, self._eos_id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
        # An instruction-tuned model often keeps its base's EOS as one of the other two.
        self._reserved = list(filter(None, (self._eos, self.tokenizer.pad_token, self.tokenizer.unk_token)))
        if self._eos_id is None:
            raise UserError(
                "The tokenizer has no eos_token to end answers. Set one in tokenizer_config.json."
            )

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template, self.template_variables)

    def digest(self) -> str:
        """A hash of everything but the rows that decides the tokens."""
        settings = [_VERSION, list(map(dataclasses.astuple, self.shapers)), self.seq_len, self.skip_broken]
        settings.append(self.split_text_at)
        tokens = [self._pieces.digest(), self.tokenizer.bos_token, self._eos]
        text = json.dumps(
            [settings, tokens, self.template, self.template_variables], sort_keys=True, default=str
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[list[Sequence]]:
        """Batches of sequences, in the records' order. A preference pair is two neighbours."""
        batch: list[tuple[Record, list[_Draft]]] = []
        characters = 0
        working: set[int] = set()  # the sources that have given a row
        for record in records:
            if drafts := self._draft_record(record, notes, record.source in working):
                batch.append((record, drafts))
                working.add(record.source)
                characters += sum(len(text) for draft in drafts for piece in draft.pieces for text in piece)
            if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                yield self._tokenise(batch, notes)
                batch, characters = [], 0
        yield self._tokenise(batch, notes)

    def _draft_record(self, record: Record, notes: Notes, source_works: bool) -> list[_Draft]:
        remarks: list[str] = []
        try:
            examples = self.shapers[record.source].examples(record.row, remarks.append)
            drafts = [self._draft(example, remarks.append) for example in examples]
        except Dropped as reason:
            notes.add(f"Rows dropped because {reason}", record.place)
            return []
        except BrokenRecord as error:
            self._skip_or_refuse(record, error, notes, source_works)
            return []
        if len(drafts) == 2 and drafts[0] == drafts[1]:
            remarks.append("Pairs whose chosen and rejected are the same, and teach nothing")
        if len(notes.counts) + len(remarks) > _MOST_NOTES:
            fresh = [
                one for one in dict.fromkeys(remarks) if one.endswith(UNUSED) and one not in notes.counts
            ]
            unlisted = set(fresh[max(0, _MOST_NOTES - len(notes.counts)) :])
            remarks = [
                f"Rows with yet another key that {UNUSED}" if one in unlisted else one for one in remarks
            ]
        for remark in dict.fromkeys(remarks):
            notes.add(remark, record.place)
        return drafts

    def _skip_or_refuse(self, record: Record, error: BrokenRecord, notes: Notes, source_works: bool) -> None:
        if not self.skip_broken:
            advice = "To leave out rows that can't be used, set data.skip_broken=true."
            if is_unfit := isinstance(error, WrongColumns) and not source_works:
                advice = OWN_TEMPLATES if len(self.shapers) > 1 else ""
            raise (UserError if is_unfit else BadRow)(f"{record.place}: {error}\n{advice}".strip()) from None
        notes.add(SKIPPED, f"{record.place}: {error}")

    def _draft(self, example: Example, note: Note) -> _Draft:
        if isinstance(example, Text):
            if not example.text.strip() and not example.before:
                raise Dropped("the text is empty")
            draft = self._draft_text(example.before, example.text, TEXT, example.ends, note)
        elif isinstance(example, Completion):
            if example.completion.strip() in ("", self._eos):
                raise Dropped("an answer is empty")
            if not example.prompt.strip():
                note("Rows whose prompt is empty")
            draft = self._draft_text(example.prompt, example.completion, COMPLETION, True, note)
        else:
            draft = _Draft(self.chat.pieces(example, note), CHAT, False)
        check_unicode("".join(itertools.chain(*draft.pieces)))
        return draft

    def _draft_text(self, context: str, trained: str, kind: int, needs_eos: bool, note: Note) -> _Draft:
        if needs_eos and trained.rstrip().endswith(self._eos):
            trained = trained.rstrip().removesuffix(self._eos)
        for token in self._reserved:  # such text is often rendered beforehand, so they are meant
            if token in context or token in trained:
                note(kept_token(token))
        return _Draft([[context], [trained]], kind, needs_eos)

    def _tokenise(self, batch: list[tuple[Record, list[_Draft]]], notes: Notes) -> list[Sequence]:
        flat = [draft for _, drafts in batch for draft in drafts]
        limits = [
            None if draft.kind == TEXT else 2 * self.seq_len for draft in flat
        ]  # only text is kept whole
        tokenised = iter(self._pieces.encode([draft.pieces for draft in flat], limits))
        sequences: list[Sequence] = []
        for record, drafts in batch:
            whole = [self._join(draft, next(tokenised), record) for draft in drafts]
            if drafts[0].kind == TEXT:
                sequences += self._split(whole[0], record, notes)
            elif any(max(1, sequence.runs[0]) >= self.seq_len for sequence in whole):
                reason = f"the prompt alone fills data.seq_len ({self.seq_len})"
                notes.add(f"Rows dropped because {reason}", record.place)
            else:
                # Only a last, untrained run can be lost without harm.
                if any(sum(one.runs[: len(one.runs) // 2 * 2]) > self.seq_len for one in whole):
                    notes.add(f"Rows cut at data.seq_len ({self.seq_len}), losing their end", record.place)
                sequences += [self._cut(sequence) for sequence in whole]
        return sequences

    def _join(self, draft: _Draft, pieces: list[list[int]], record: Record) -> Sequence:
        opening = self._pieces.opening
        if draft.kind != CHAT and opening:  # a chat template writes its own BOS
            first = 0 if pieces[0] else 1
            if pieces[first][: len(opening)] == opening:
                pieces[first] = pieces[first][len(opening) :]
            pieces[0] = opening + (pieces[0] if draft.kind == COMPLETION else [])
        if draft.needs_eos:
            pieces[1].append(self._eos_id)
        prompt = draft.pieces[1:] if draft.kind == TEXT else draft.pieces[: len(pieces) // 2 * 2 - 1]
        token_ids, key = list(itertools.chain(*pieces)), prompt_key("".join(itertools.chain(*prompt)))
        return Sequence(token_ids, list(map(len, pieces)), record.source, key, draft.kind, record)

    def _cut(self, sequence: Sequence) -> Sequence:
        if len(sequence.token_ids) <= self.seq_len:
            return sequence
        edges = [min(edge, self.seq_len) for edge in itertools.accumulate(sequence.runs, initial=0)]
        runs = [end - start for start, end in itertools.pairwise(edges)]
        return sequence._replace(token_ids=sequence.token_ids[: self.seq_len], runs=runs)

    def _split(self, document: Sequence, record: Record, notes: Notes) -> list[Sequence]:
        """Each part opens with BOS, or else with the token before it, so that every token is predicted."""
        longest = min(self.split_text_at or self.seq_len, self.seq_len)
        ids, opening = document.token_ids, self._pieces.opening[: longest - 1]
        if len(ids) <= longest:
            return [document]
        notes.add("Texts split into several examples, with nothing lost", record.place)
        room = longest - max(1, len(opening))
        parts = []
        for start in range(max(1, document.runs[0]), len(ids), room):
            lead, body = opening or [ids[start - 1]], ids[start : start + room]
            parts.append(
                Sequence(lead + body, [len(lead), len(body)], document.source, _key(str(body)), TEXT)
            )
        return parts


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise BrokenRecord(
            f"its text isn't valid Unicode at {near!a}. Save the file as UTF-8, or set data.encoding"
        ) from None


def prompt_key(text: str) -> int:
    return _key(" ".join(text[:_KEYED_CHARACTERS].casefold().split()))


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
