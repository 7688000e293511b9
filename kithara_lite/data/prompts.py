"""Read rows as prompts for the model to answer, with the ids that training puts before their answers."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.console import warn
from kithara_lite.data.chat.messages import (
    is_prefill,
    link_results_to_calls,
    place_images,
    read_messages,
    shown,
)
from kithara_lite.data.chat.template import ChatTemplate, Template
from kithara_lite.data.encoder import (
    CHAT,
    COMPLETION,
    Encoded,
    Encoder,
    check_unicode,
    prompt_key,
    with_images,
)
from kithara_lite.data.example import Example, Tokens, images_of
from kithara_lite.data.exchanges import earlier_questions
from kithara_lite.data.processors import processor_of
from kithara_lite.data.readers.image_files import ImageFinder, without_images
from kithara_lite.data.readers.sources import SourceOpener, for_json, read_records
from kithara_lite.data.records import BrokenRecord, Completion, Conversation, Message, Note, Notes, RawRow
from kithara_lite.data.shapes import Shaper
from kithara_lite.data.tokenizer import PieceTokenizer, decode, decode_span, opening_ids
from kithara_lite.errors import UserError
from kithara_lite.scoring.answer import Reply, ReplyForm, marks_reasoning, open_reasoning

Asked = str | Completion | Conversation  # a Completion is text with images


class Prompt(NamedTuple):
    ids: list[int]  # `Tokens`, if it has images
    prompt: str | list[Message]  # messages only where the row holds messages
    expected: str | None  # the row's answer, if it has one
    row: dict[str, Any]  # the row's own columns, as JSON can hold them
    place: str  # such as "rows.csv, line 7"
    is_chat: bool  # whether `ids` are in the chat template
    source: int
    form: ReplyForm = ReplyForm()
    remarks: tuple[str, ...] = ()  # on how the row was read
    asked: Asked | None = None  # what `ids` encode, unless the row is token ids
    image_paths: Mapping[str, Any] = {}  # the row's column of images, as files that open from any folder

    @property
    def columns(self) -> dict[str, Any]:
        """The row, as a user's function is given it."""
        return self.row | dict(self.image_paths)

    @property
    def conversation(self) -> Conversation:
        """What was asked, with plain text as a user's turn."""
        if self.asked is None:
            raise BrokenRecord("it is token ids, to which no tools can be added. Give its text or messages")
        if isinstance(self.asked, Conversation):
            return self.asked
        text, _, images = Completion(self.asked, "") if isinstance(self.asked, str) else self.asked
        return Conversation(
            [{"role": "user", "content": text} | ({"images": list(images)} if images else {})]
        )

    def answered(self, text: str, token_ids: list[int], is_cut_off: bool) -> Reply:
        """For scoring. `text` has the special tokens, but for the one that it stopped at."""
        of_row = (self.expected, self.columns, self.place, self.form)
        return Reply(self.prompt, text, token_ids, *of_row, is_cut_off)


def prompt_end(ids: list[int], tokenizer: Any) -> str:
    """Enough for a mark that opens reasoning, at a byte a token."""
    return decode(tokenizer, ids[-32:])


@dataclass(frozen=True)
class PromptEncoder:
    """A prompt's token ids, as training puts them before an answer. Every prompt is encoded here."""

    tokenizer: Any
    template: Template | None
    variables: Mapping[str, Any] | None = None  # of the template
    system: str | None = None  # these two are for the conversations that have none of their own
    tools: list[dict[str, Any]] | None = None
    finder: ImageFinder = field(default_factory=ImageFinder, compare=False)

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.template, self.variables)

    @cached_property
    def reply_form(self) -> ReplyForm:
        """How answers in a chat are marked up. A mark counts if it is in the template or a special token."""
        added = self.tokenizer.added_tokens_decoder
        special = {number: token.content for number, token in added.items() if token.special}
        known = f"{self.template} {' '.join(special.values())}"
        return ReplyForm(special, marks_reasoning(known), "tool_call" in known.lower())

    def encode(self, prompt: Asked, note: Note, folder: str = "") -> list[int]:
        """Text is taken as it is, after the start token. A conversation goes into the chat template. With
        images, whose paths start from `folder`, the result is `Tokens`."""
        given = Completion(prompt, "") if isinstance(prompt, str) else prompt
        content, images = with_images(given, processor_of(self.tokenizer), self.finder, folder, note)
        check_unicode(json.dumps([content, self.system, self.tools], ensure_ascii=False, default=str))
        ids = self._of_text(content) if isinstance(content, Completion) else self._of_chat(content, note)
        return Tokens(ids, images) if images else ids

    def _of_text(self, text: Completion) -> list[int]:
        processor = processor_of(self.tokenizer)
        fragments = processor.plain(text.prompt, text.images) if processor else [text.prompt]
        if len(fragments) == 1:
            ids = self.tokenizer.encode(fragments[0], add_special_tokens=False, verbose=False)
        else:
            [[ids]] = PieceTokenizer(self.tokenizer).encode([[fragments]])
        if not ids and not self._opening:
            raise BrokenRecord("its prompt is empty, and this tokenizer has no start token")
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _of_chat(self, prompt: Conversation, note: Note) -> list[int]:
        messages, tools, variables = prompt
        if self.system is not None and messages[0]["role"] in ("system", "developer"):
            note("Rows that keep their own system message, in place of the one given")
        elif self.system is not None:
            messages = [{"role": "system", "content": self.system}, *messages]
        if self.tools and tools:
            note("Rows that keep their own tools, in place of those given")
        return self.chat.asking(Conversation(messages, tools or self.tools, variables), note)

    def asked_as(self, prompt: Prompt, asked: Asked, note: Note, folder: str = "") -> Prompt:
        """The prompt with the ids of `asked`, and the form that answers to that take."""
        if not isinstance(asked, str):  # it is kept, so its images are files by now, and not in memory
            asked, _ = with_images(asked, processor_of(self.tokenizer), self.finder, folder, note)
        ids, prefill = self.encode(asked, note), ""
        if not isinstance(asked, Conversation):
            form = ReplyForm(self.reply_form.special_tokens)
        else:
            form = replace(self.reply_form, tools=asked.tools or self.tools or ())
            prefill = last["content"] if is_prefill(last := asked.messages[-1]) else ""
        form = replace(form, opening=open_reasoning(prompt_end(ids, self.tokenizer), prefill))
        return prompt._replace(ids=ids, is_chat=isinstance(asked, Conversation), form=form, asked=asked)

    def offering(self, prompt: Prompt, tools: list[dict[str, Any]], note: Note) -> Prompt:
        """The prompt as a conversation with these tools, unless its row lists its own."""
        asked = prompt.conversation
        if asked.tools and asked.tools != tools:
            note("Rows that show the model their own tools, in place of those given")
        return self.asked_as(prompt, asked._replace(tools=asked.tools or tools), note)

    def by_turn(self, prompt: Prompt, note: Note) -> list[Prompt]:
        """A prompt for each earlier answer in its conversation, and then itself."""
        questions = earlier_questions(prompt.asked) if isinstance(prompt.asked, Conversation) else []
        earlier = [
            self.asked_as(prompt._replace(prompt=messages, expected=expected), asked, note)
            for asked, messages, expected in questions
        ]
        return [*earlier, prompt]

    def encode_given(self, asked: Any, images: Sequence[Any] = ()) -> list[int]:
        """Text or a list of messages, and any images beside them, as a user hands them to `generate`."""
        return self.given_prompt(asked, images).ids

    def given_prompt(
        self, asked: Any, images: Sequence[Any], tools: list[dict[str, Any]] | None = None
    ) -> Prompt:
        remarks: list[str] = []
        prompt = Prompt([], asked, None, {"prompt": asked}, "the conversation", False, 0)
        try:
            if isinstance(asked, str):
                asked = shown(asked, "", images or None)
            else:
                turns = read_messages(list(asked), "the conversation", remarks.append)
                asked = Conversation(link_results_to_calls(place_images(turns, images or None)), tools)
            prompt = self.asked_as(prompt, asked, remarks.append)
        except BrokenRecord as error:
            raise UserError(f"Can't answer this request: {error}.") from None
        for remark in dict.fromkeys(remarks):
            warn(f"{remark} (a prompt for generation)")
        return prompt

    @cached_property
    def _opening(self) -> list[int]:
        return opening_ids(self.tokenizer)


def read_prompts(source: Any, encoder: PromptEncoder, data: DataConfig, notes: Notes) -> Iterator[Prompt]:
    """Every row of `source`, read lazily as `data` says. None is cut or dropped for length."""
    shaper = Shaper("prompts", data.prompt, data.completion, data.chat, bool(encoder.template))
    shaper = replace(shaper, images=data.images, sees=bool(processor_of(encoder.tokenizer)))
    splits = ("test", "validation", "train")
    sources = SourceOpener(shaper, data.encoding, False, splits, image_folder=data.image_folder).open(source)
    reader = PromptReader(encoder, [one.shaper for one in sources], data.skip_broken)
    yield from reader.read(read_records(sources, notes), notes)


class PromptReader(Encoder):
    def __init__(self, encoder: PromptEncoder, shapers: list[Shaper], skip_broken: bool) -> None:
        super().__init__(
            encoder.tokenizer, shapers, encoder.template, encoder.variables or {}, 0, skip_broken
        )
        self.encoder = encoder

    @classmethod
    def like(cls, other: Encoder) -> Self:
        encoder = PromptEncoder(
            other.tokenizer, other.template, other.template_variables, finder=other.finder
        )
        return cls(encoder, [shaper.for_prompts() for shaper in other.shapers], other.skip_broken)

    def read(self, records: Iterable[RawRow], notes: Notes) -> Iterator[Prompt]:
        for _, prompt, remarks in self.usable(records, notes, self._prompt):
            yield prompt._replace(remarks=tuple(remarks))

    def sequence(self, prompt: Prompt) -> Encoded:
        """As a data set stores it, with the token that ends an answer in the answer's place."""
        added = self.tokenizer.get_added_vocab() if prompt.is_chat else {}
        ends = [added[tag] for tag in (self.encoder.chat.end_of_turn if added else ()) if tag in added]
        key = prompt_key(decode(self.tokenizer, prompt.ids), images := images_of(prompt.ids))
        tokens = Tokens([*prompt.ids, [*ends, self.eos_id][0]], images)
        example = Example(tokens, [0] * len(prompt.ids) + [1])
        return Encoded(example, prompt.source, key, CHAT if prompt.is_chat else COMPLETION)

    def _of_tokens(self, example: Example, record: RawRow) -> Prompt:
        """The last trained span is the expected answer. If that leaves no prompt, all of it is the prompt."""
        self.check_tokenised(example)
        tokens, expected = example.tokens, None
        start, end = [[0, 0], *example.trained_spans()][-1]
        if start > 1:
            end -= tokens[end - 1] in self.encoder.reply_form.special_tokens  # it ends the answer
            tokens, expected = tokens[:start], decode_span(self.tokenizer, tokens, start, end)
        ids, row = tokens.tolist(), {} if record.row is example else _as_json(record.row)
        form = replace(self.encoder.reply_form, opening=open_reasoning(prompt_end(ids, self.tokenizer), ""))
        return Prompt(
            ids, decode(self.tokenizer, ids), expected, row, record.place, False, record.source, form
        )

    def _prompt(self, record: RawRow, note: Note) -> Prompt:
        if isinstance(question := self.shapers[record.source].question(record.row, note), Example):
            return self._of_tokens(question, record)
        asked, prompt, expected = question
        check_unicode(expected or "")
        if isinstance(asked, str) and not asked.strip():
            note("Rows whose prompt is empty")
        made = Prompt([], prompt, expected, {}, record.place, False, record.source)
        made = self.encoder.asked_as(made, asked, note, record.folder)
        if not images_of(made.ids):
            return made._replace(row=_as_json(record.row))
        return made._replace(row=_as_json(without_images(record.row)), image_paths=self._image_paths(record))

    def _image_paths(self, record: RawRow) -> dict[str, Any]:
        shaper = self.shapers[record.source]
        entries, column = shaper.column_images(record.row), shaper.image_column(record.row)
        paths = [self.encoder.finder.find(one, record.folder, lambda remark: None).source for one in entries]
        if not paths or not all(isinstance(path, str) for path in paths):
            return {}
        return {str(column): paths[0] if entries[0] is record.row[column] else paths}


def _as_json(row: Mapping[Any, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(row), default=for_json), parse_constant=lambda _: None)
