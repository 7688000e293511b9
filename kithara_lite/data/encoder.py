"""Turn records into sequences of token ids, each token marked as trained or not."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from kithara_lite.data.chat import ChatTemplate
from kithara_lite.data.records import BrokenRecord, Completion, Dropped, Example, Notes, Record, Text
from kithara_lite.data.shapes import Shaper
from kithara_lite.data.tokenizer import PieceTokenizer
from kithara_lite.errors import UserError

# Raise this whenever the same input would give other tokens, so that old caches aren't used.
_VERSION = 4
_BATCH_RECORDS, _BATCH_CHARACTERS = 2000, 2_000_000


class Sequence(NamedTuple):
    token_ids: list[int]
    runs: list[int]  # the lengths of its runs: context, trained, context, trained, ...
    source: int
    prompt_key: int  # equal for prompts that differ only in case and spacing
    kind: int  # an index into KINDS


KINDS = ("plain text", "prompt and completion", "chat")
TEXT, COMPLETION, CHAT = range(3)


class _Draft(NamedTuple):
    """An example as text. Pieces alternate between context and trained, and start with context."""

    pieces: list[str]
    kind: int
    needs_eos: bool


@dataclasses.dataclass
class Encoder:
    tokenizer: Any
    shapers: list[Shaper]  # one for each source
    template: str | None
    template_variables: Mapping[str, Any]
    seq_len: int
    skip_broken: bool

    def __post_init__(self) -> None:
        self._pieces = PieceTokenizer(self.tokenizer)
        self._eos, self._eos_id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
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
        tokens = [self._pieces.digest(), self.tokenizer.bos_token, self._eos]
        text = json.dumps(
            [settings, tokens, self.template, self.template_variables], sort_keys=True, default=str
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def encode(self, records: Iterable[Record], notes: Notes) -> Iterator[list[Sequence]]:
        """Batches of sequences, in the records' order. A preference pair is two neighbours."""
        batch: list[tuple[Record, list[_Draft]]] = []
        characters = 0
        for record in records:
            if drafts := self._draft_record(record, notes):
                batch.append((record, drafts))
                characters += sum(len(piece) for draft in drafts for piece in draft.pieces)
            if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                yield self._tokenise(batch, notes)
                batch, characters = [], 0
        yield self._tokenise(batch, notes)

    def _draft_record(self, record: Record, notes: Notes) -> list[_Draft]:
        note = partial(notes.add, place=record.place)
        try:
            examples, unused = self.shapers[record.source].examples(record.row)
            drafts = [self._draft(example, note) for example in examples]
        except Dropped as reason:
            note(f"Rows dropped because {reason}")
            return []
        except BrokenRecord as error:
            if not self.skip_broken:
                skip = "To leave out rows that can't be used, set data.skip_broken=true."
                raise UserError(f"{record.place}: {error}\n{skip}") from None
            notes.add("Broken rows skipped", f"{record.place}: {error}")
            return []
        for column in unused if len(notes.counts) < 50 else ():
            note(f"Rows whose column {column[:40]} isn't used")
        if len(drafts) == 2 and drafts[0] == drafts[1]:
            note("Pairs whose chosen and rejected are the same, and teach nothing")
        return drafts

    def _draft(self, example: Example, note: Callable[[str], None]) -> _Draft:
        if isinstance(example, Text):
            if not example.text.strip() and not example.before:
                raise Dropped("the text is empty")
            draft = _Draft([example.before, example.text], TEXT, example.ends)
        elif isinstance(example, Completion):
            if example.completion.strip() in ("", self._eos):
                raise Dropped("an answer is empty")
            if not example.prompt.strip():
                note("Rows whose prompt is empty")
            draft = _Draft([example.prompt, example.completion], COMPLETION, True)
        else:
            text, spans = self.chat.spans(example, note)
            edges = [0, *itertools.chain.from_iterable(spans), len(text)]
            draft = _Draft([text[start:end] for start, end in itertools.pairwise(edges)], CHAT, False)
        if draft.needs_eos and draft.pieces[1].rstrip().endswith(self._eos):
            draft.pieces[1] = draft.pieces[1].rstrip().removesuffix(self._eos)
        try:
            "".join(draft.pieces).encode()
        except UnicodeEncodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 10]
            raise BrokenRecord(f"its text isn't valid Unicode at {near!a}. Save the file as UTF-8") from None
        return draft

    def _tokenise(self, batch: list[tuple[Record, list[_Draft]]], notes: Notes) -> list[Sequence]:
        tokenised = iter(self._pieces.encode([draft.pieces for _, drafts in batch for draft in drafts]))
        sequences: list[Sequence] = []
        for record, drafts in batch:
            whole = [self._join(draft, next(tokenised), record.source) for draft in drafts]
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

    def _join(self, draft: _Draft, pieces: list[list[int]], source: int) -> Sequence:
        opening = self._pieces.opening
        if draft.kind != CHAT and opening:  # a chat template writes its own BOS
            first = 0 if pieces[0] else 1
            if pieces[first][: len(opening)] == opening:
                pieces[first] = pieces[first][len(opening) :]
            pieces[0] = opening + (pieces[0] if draft.kind == COMPLETION else [])
        if draft.needs_eos:
            pieces[1].append(self._eos_id)
        prompt = draft.pieces[1] if draft.kind == TEXT else "".join(draft.pieces[: len(pieces) // 2 * 2 - 1])
        key = _key(" ".join(prompt.casefold().split()))
        return Sequence(list(itertools.chain(*pieces)), list(map(len, pieces)), source, key, draft.kind)

    def _cut(self, sequence: Sequence) -> Sequence:
        if len(sequence.token_ids) <= self.seq_len:
            return sequence
        edges = [min(edge, self.seq_len) for edge in itertools.accumulate(sequence.runs, initial=0)]
        runs = [end - start for start, end in itertools.pairwise(edges)]
        return sequence._replace(token_ids=sequence.token_ids[: self.seq_len], runs=runs)

    def _split(self, document: Sequence, record: Record, notes: Notes) -> list[Sequence]:
        """Each part opens with BOS, or else with the token before it, so that every token is predicted."""
        ids, opening = document.token_ids, self._pieces.opening[: self.seq_len - 1]
        if len(ids) <= self.seq_len:
            return [document]
        notes.add("Texts split into several examples, with nothing lost", record.place)
        room = self.seq_len - max(1, len(opening))
        parts = []
        for start in range(max(1, document.runs[0]), len(ids), room):
            lead, body = opening or [ids[start - 1]], ids[start : start + room]
            parts.append(
                Sequence(lead + body, [len(lead), len(body)], document.source, _key(str(body)), TEXT)
            )
        return parts


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
