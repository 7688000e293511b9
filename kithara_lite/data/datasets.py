"""The data sets that a Dataloader takes: a source, tokenised once, and a selection of its examples."""

import copy
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from kithara_lite.data.chat.template import Template, find_template
from kithara_lite.data.columns import LABEL, Task
from kithara_lite.data.encoder import (
    CHAT,
    KINDS,
    OWN_TEMPLATES,
    PROMPTED_TOKENS,
    SKIPPED,
    WITHOUT_PROMPT,
    Encoded,
    Encoder,
    images_within,
)
from kithara_lite.data.example import Image, Tokens
from kithara_lite.data.processors import processor_of
from kithara_lite.data.prompts import Prompt, PromptEncoder, PromptReader
from kithara_lite.data.readers.image_files import ImageFinder
from kithara_lite.data.readers.mixing import choose_weights, mix, windows
from kithara_lite.data.readers.sources import SourceOpener, read_records, read_with_progress
from kithara_lite.data.records import Notes, RawRow
from kithara_lite.data.shapes import Shaper
from kithara_lite.data.store import TokenStore
from kithara_lite.data.tokenizer import choose_tokenizer, decode, decode_span
from kithara_lite.errors import UserError
from kithara_lite.locations import cache_folder
from kithara_lite.scoring.tools import Toolbox


class Dataset:
    """Tokenised examples. The first six arguments are Kithara's; the rest are the config's `data` keys.

    `source` is a file, a glob, a hub data set, a list of those, a list of rows or of `Example`s, or a
    pandas, `datasets` or Ray data set. An entry of a list of files may be a mapping of `path` and its own
    `prompt`, `completion`, `chat`, `encoding`, `image_folder` and `weight`.

    `custom_formatting_fn` takes a row and returns a row, or a string of plain text.
    `column_mapping` then maps our name to your column, as in `{"prompt": "question"}`.
    `fields` names the numeric columns that a custom loss or objective is to find in its batch.
    `images` names the column of images, if it has no usual name. Rows with that column go into the chat
    template even without `chat`, unless `images_in_chat` is false.
    `split_text_at` splits plain text into parts that are shorter than `max_seq_len`.
    """

    task: ClassVar[Task]
    has_auto_length = False  # nobody asked for `max_seq_len`, so a run may shorten the rows
    fill_limit: int | None = None  # a packed row takes no further example past this many tokens
    toolbox: Toolbox | None = None  # with one, a prompt is answered by an episode

    def __init__(
        self,
        source: Any,
        tokenizer: Any = None,
        tokenizer_handle: str | None = None,
        column_mapping: Mapping[str, str] | None = None,
        max_seq_len: int = 1024,
        custom_formatting_fn: Callable[[Any], Any] | None = None,
        *,
        prompt: str | None = None,
        completion: str | None = None,
        chat: bool = False,
        chat_template: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        weights: Sequence[float] | None = None,
        fields: Sequence[str] = (),
        images: str | bool | None = None,
        images_in_chat: bool = True,
        image_folder: str | os.PathLike[str] | None = None,
        skip_broken: bool = False,
        encoding: str | None = None,
        streaming: bool = False,
        splits: Sequence[str] = ("train",),
        split_text_at: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(max_seq_len, int) or max_seq_len < 2:
            raise UserError(f"max_seq_len is {max_seq_len!r}. It must be a whole number, 2 or more.")
        if self.task == "text" and chat_template:
            raise UserError("Plain text has no chat template. Use SFTDataset for one.")
        if streaming and self.task not in ("sft", "text"):
            what = "Prompts for the model to answer" if self.task == "prompts" else "Preference data"
            raise UserError(f"{what} can't be streamed. Set data.streaming=false.")
        self.tokenizer = choose_tokenizer(tokenizer, tokenizer_handle)
        self.max_seq_len, self.packed, self.stream = max_seq_len, False, streaming

        template = find_template(self.tokenizer, chat_template)
        mapping = tuple(sorted((column_mapping or {}).items()))
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        self.processor = processor_of(self.tokenizer)
        is_chat = None if self.processor and images_in_chat and not chat else chat
        shaper = Shaper(self.task, prompt, completion, is_chat, bool(template), mapping, names)
        shaper = replace(shaper, images=images, sees=bool(self.processor))
        image_folder = os.fspath(image_folder) if image_folder else None
        opener = SourceOpener(shaper, encoding, streaming, splits, bool(custom_formatting_fn), image_folder)
        sources = opener.open(source)
        if custom_formatting_fn:
            sources = [opener.formatted(one, custom_formatting_fn) for one in sources]
        shapers, variables = [one.shaper for one in sources], chat_template_args or {}
        cache = cache_folder(os.fspath(cache_dir) if cache_dir else None)
        finder = ImageFinder(None if streaming else cache / "images")
        encoder = Encoder(
            self.tokenizer, shapers, template, variables, max_seq_len, skip_broken, split_text_at, finder
        )
        weights = choose_weights(weights, [one.weight for one in sources])

        self.encoder, self.source_weights, self.sources = encoder, weights, sources
        self.source_names = [one.name for one in sources]
        self._source_digests = [[part.digest() for part in one.parts] for one in sources]
        encodings = [one.encoding for one in sources]
        # The same rows name other images when they lie in another folder.
        folders = [part.folder for one in sources for part in one.parts] if self.processor else []
        self._cache_entry = (
            cache / "tokens" / short_hash(encoder.digest(), encodings, self._source_digests, *folders)
        )
        self.selection_notes: list[str] = []
        self.store = self.tokenise()
        examples = np.arange(len(self.store.index) // self.sequences_per_example)
        if not len(examples):
            reasons = self.store.notes.lines() or ["It has no rows."]
            raise UserError("\n".join([f"Nothing to train on in {', '.join(self.source_names)}.", *reasons]))
        if SKIPPED in self.store.notes.counts and not self.stream:
            for number in np.setdiff1d(np.arange(len(sources)), self.store.index["source"]):
                lost = f"With data.skip_broken, nothing is left of {sources[number].name}."
                raise UserError("\n".join([lost, *self.store.notes.lines(), OWN_TEMPLATES]))
        self.examples = self._mix(examples)
        if isinstance(images, str) and self.processor and not self.stream and not self.image_tokens().any():
            raise UserError(
                f"data.images names the column {images}, and no row has an image there. Correct it."
            )
        if (chat_template or chat_template_args) and not self.chat_template:
            self.selection_notes.append("The chat template isn't used, as no row is chat. See data.chat")

    def tokenise(self) -> TokenStore:
        if self.stream:  # its first window stands in for the whole in summaries
            return self.tokenise_window(next(self.windows(0, Notes())))
        return TokenStore.cached(self._cache_entry, self._encode, self.processor, self.encoder.finder)

    def windows(self, seed: int | None, notes: Notes) -> Iterator[list[RawRow]]:
        """A stream's rows, a window at a time and without end."""
        return windows(self.sources, self.source_weights, seed, notes)

    def tokenise_window(self, window: list[RawRow]) -> TokenStore:
        return TokenStore.in_memory(lambda notes: self.encoder.encode(window, notes))

    def _encode(self, notes: Notes) -> Iterator[list[Encoded]]:
        return self.encoder.encode(read_with_progress(self.sources, notes), notes)

    @property
    def field_names(self) -> tuple[str, ...]:
        """The float32 arrays that its batches have beside the usual ones."""
        return self.store.field_names

    @property
    def is_preference(self) -> bool:
        return self.task == "preference"

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.is_preference else 1

    def __len__(self) -> int:
        if self.stream:
            raise TypeError("A streamed data set has no length.")
        return len(self.examples)

    def __bool__(self) -> bool:
        return True

    def sequences(self, examples: np.ndarray) -> np.ndarray:
        """The numbers in the store, [n, 1] or for pairs [n, 2], of the examples numbered `examples` [n]."""
        return examples[:, None] * self.sequences_per_example + np.arange(self.sequences_per_example)

    def column(self, name: str) -> np.ndarray:
        """A column of the store's index for the selected examples: [examples, 1], or [examples, 2]."""
        return self.store.index[name][self.sequences(self.examples)]

    def image_tokens(self) -> np.ndarray:
        """The placeholder tokens of each selected example's images, shaped as a `column`."""
        return self.store.image_sizes[self.sequences(self.examples), 1]

    def images(self) -> Iterator[Image]:
        """Those of each selected example, in file order. An image comes as often as it is used."""
        sequences = self.sequences(np.unique(self.examples)).ravel()
        for sequence in sequences[self.store.image_sizes[sequences, 0] > 0].tolist():
            yield from self.store.images(sequence)

    def to_packed_dataset(self) -> Self:
        """The same examples, several to a row. They never see each other."""
        packed = copy.copy(self)
        packed.packed = True
        return packed

    def sample(self, count: int, seed: int = 0) -> Self:
        """A seeded sample, in file order."""
        self._refuse_stream("data.max_examples")
        if count < 1:
            raise UserError(f"A sample of {count} examples would be empty. Ask for 1 or more.")
        if count >= len(self.examples):
            return self
        chosen = np.random.default_rng([seed, 1]).choice(len(self.examples), count, replace=False)
        note = f"A seeded sample of {count:,} from {len(self):,} examples"
        return self._select(self.examples[np.sort(chosen)], note)

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Hold out a seeded `fraction`. Returns the training data, and the held-out data."""
        self._refuse_stream("A fraction as data.eval")
        if not 0 < fraction < 1:
            raise UserError(f"The fraction to hold out is {fraction}. Give one between 0 and 1.")
        distinct = np.unique(self.examples)
        count = max(1, round(fraction * len(distinct)))
        if count >= len(distinct):
            raise UserError(f"data.eval: holding out {fraction} of {len(distinct)} examples leaves none.")
        order = np.random.default_rng([seed, 2]).permutation(distinct)
        rest = self._select(self._mix(np.sort(order[count:])), f"Held out for evaluation: {count:,}")
        held_out = self._select(np.sort(order[:count]), "Held out of the training data")
        held_out.source_weights, held_out.store = None, copy.copy(self.store)
        held_out.store.notes = Notes()  # the training data's summary has them
        return rest, held_out

    def compared_with(self, train: "Dataset") -> Self:
        """The same data set, whose summary says how much of it is also in `train`."""
        shared = np.isin(self.column("key")[:, 0], train.column("key")[:, 0]).sum()
        where = "the stream's first window" if train.stream else "the training data"
        note = f"Also in {where}, by prompt and apart from case and spacing: {shared:,} of {len(self):,}"
        return self._select(self.examples, note)

    def _select(self, examples: np.ndarray, note: str) -> Self:
        selection = copy.copy(self)
        selection.examples = examples
        selection.selection_notes = [*self.selection_notes, note]
        return selection

    def _refuse_stream(self, what: str) -> None:
        if self.stream:
            raise UserError(f"{what} needs all the examples first, so it can't go with data.streaming.")

    def _mix(self, examples: np.ndarray) -> np.ndarray:
        if self.source_weights is None or self.stream:
            return examples
        sources = self.store.index["source"][examples * self.sequences_per_example]
        return mix(examples, sources, self.source_weights, self.source_names)

    @property
    def fingerprint(self) -> str:
        """A hash of the examples and their order. Checkpoints hold it, so no version may change it."""
        selected = hashlib.sha256(self.examples.astype("<i8").tobytes()).hexdigest()
        unread = [self._source_digests, self.source_weights] if self.stream else None
        rows = [self.max_seq_len, self.sequences_per_example, self.packed]
        return short_hash(self.store.digest(), selected, rows, unread)

    def bookmarks(self, seed: int | None) -> Path:
        """The file in the cache that has how many rows each window of a stream gave."""
        return self._cache_entry.with_suffix(f".{self.fingerprint}-{seed}.json")

    @property
    def chat_template(self) -> Template | None:
        """The template that the examples were rendered with, if any was."""
        return self.encoder.template if (self.store.index["kind"] == CHAT).any() else None

    @property
    def prompt_format(self) -> dict[str, Any]:
        """The `data` keys that made prompts of rows, where set. Of several sources, the first with any."""
        formats = (
            {
                key: getattr(shaper, key)
                for key in ("prompt", "completion", "chat", "images")
                if getattr(shaper, key)
            }
            for shaper in self.encoder.shapers
        )
        variables = dict(self.encoder.template_variables)
        found = next(filter(None, formats), {}) | ({"chat_template_args": variables} if variables else {})
        is_plain = all(one.chat is False for one in self.encoder.shapers) and self.image_tokens().any()
        return found | {"chat": False} if is_plain else found  # unset, images would be asked in a chat

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that end what the model is taught to write."""
        added, stops = self.tokenizer.get_added_vocab(), []
        if self.chat_template:
            chat = self.encoder.chat
            stops = [added[tag] for tag in chat.stop_tags if tag in added]
            stops += [added[tag] for tag in chat.end_of_call if added.get(tag) in self.store.token_ids]
        if not stops or (self.store.index["kind"] != CHAT).any():
            stops.append(self.tokenizer.eos_token_id)
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        index = self.store.index  # tokenised rows have no template to ask, so see how uncut answers end
        uncut = (index["kind"] == PROMPTED_TOKENS) & (index["length"] < self.encoder.seq_len)
        answers = (self.store[sequence] for sequence in evenly(np.flatnonzero(uncut), 100))
        stops += sorted(special & {int(one.tokens[one.loss_mask > 0][-1]) for one in answers})
        return tuple(dict.fromkeys(stops))

    @property
    def special_token_ids(self) -> tuple[int, ...]:
        """The tokenizer's added tokens that occur in the data."""
        return tuple(sorted(set(self.store.token_ids).intersection(self.tokenizer.added_tokens_decoder)))

    @property
    def largest_token_id(self) -> int:
        return self.store.token_ids[-1]

    def prompts(self, limit: int | None = None) -> list[tuple[list[int], str]]:
        """The ids that come before each example's last trained span, and that span without its stop token.

        A `limit` takes examples evenly from all through the data, which may be sorted.
        """
        sequences = np.unique(self.examples) * self.sequences_per_example
        sequences = sequences[~np.isin(self.store.index["kind"][sequences], WITHOUT_PROMPT)]
        stops = [decode(self.tokenizer, [token]) for token in self.stop_token_ids]
        stops += self.encoder.chat.end_of_turn if self.chat_template else []
        prompts: list[tuple[list[int], str]] = []
        for example in (self.store[sequence] for sequence in evenly(sequences, limit)):
            start, end = example.trained_spans()[-1]
            answer = decode_span(self.tokenizer, example.tokens, start, end)
            stop = next((stop for stop in stops if answer.endswith(stop)), "")
            ids = example.tokens[:start]
            prompts.append(
                (Tokens(ids.tolist(), images_within(ids, example.images)), answer.removesuffix(stop))
            )
        return prompts

    def read_prompts(self) -> list[Prompt]:
        """Each example that has a prompt, once and in file order, with its row. It reads the files again."""
        index = self.store.index[self.examples * self.sequences_per_example]
        wanted = set(index["row"][~np.isin(index["kind"], WITHOUT_PROMPT)].tolist())
        records = (one for one in read_records(self.sources, Notes()) if one.ordinal in wanted)
        return list(PromptReader.like(self.encoder).read(records, Notes()))

    @cached_property
    def prompt_encoder(self) -> PromptEncoder:
        return PromptReader.like(self.encoder).encoder

    def headline(self) -> str:
        lengths = self.column("length")
        tokens, trained = int(lengths.sum(dtype=np.int64)), int(self.column("trained").sum(dtype=np.int64))
        kinds = ", ".join(KINDS[kind] for kind in np.flatnonzero(np.bincount(self.column("kind")[:, 0])))
        return (
            f"{'Streamed. In the first window: ' if self.stream else ''}{len(lengths):,} "
            f"{'pairs' if self.is_preference else 'examples'} ({kinds}), {tokens:,} tokens, "
            f"{trained / tokens:.0%} trained; median length {np.median(lengths):.0f}, longest {lengths.max()}"
        )

    def summary(self) -> list[str]:
        """What will be trained on, and everything that was dropped, cut or assumed on the way."""
        lines = [self.headline()]
        if (taken := self.image_tokens()[:, 0]).any():
            count = self.store.image_sizes[self.examples * self.sequences_per_example, 0].sum()
            total, share = taken.sum(dtype=np.int64), taken.mean() / self.column("length")[:, 0].mean()
            lines.append(
                f"Images: {count:,}, in {np.count_nonzero(taken):,} examples. They take {total:,} tokens "
                f"({share:.0%}): {total / count:,.0f} an image, and at most {taken.max():,} in an example"
            )
        if len(self.source_names) > 1:
            counts = np.bincount(self.column("source")[:, 0], minlength=len(self.source_names))
            for name, count in zip(self.source_names, counts, strict=True):
                lines.append(f"From {name}: {count:,} ({count / len(self.examples):.0%})")
        if self.source_weights and (repeats := len(self.examples) - len(np.unique(self.examples))):
            lines.append(f"Repeats that make up the shares in data.weights: {repeats:,}")
        if fields := [name for name in self.field_names if (self.task, name) != ("unpaired", LABEL)]:
            lines.append(f"Fields, read only by a custom loss or objective: {', '.join(fields)}")
        tags = self.encoder.chat.end_of_turn if self.chat_template else []
        for tag in tags:
            if tag not in self.tokenizer.get_added_vocab():
                lines.append(
                    f"The template ends turns with {tag}, which isn't one token here, so generation won't "
                    "stop at it. Add it to model.new_tokens, or set data.chat_template=plain"
                )
        return lines + self.selection_notes + self.store.notes.lines()


class SFTDataset(Dataset):
    """Prompts with answers, conversations, plain text or token ids, told apart by their columns."""

    task = "sft"


class TextCompletionDataset(Dataset):
    """Plain text, from the column `text`. Every token is trained."""

    task = "text"


class PreferenceDataset(Dataset):
    """Rows of `prompt`, `chosen` and `rejected`, as strings or messages."""

    task = "preference"


class UnpairedDataset(Dataset):
    """Unpaired preferences: prompts with answers, or conversations, and a `label` that is true for a
    desirable answer. Only those answers are expected of the model, in samples and metrics."""

    task = "unpaired"

    @property
    def is_desirable(self) -> np.ndarray:
        """[examples]."""
        return self.store.first_values(LABEL)[self.examples] > 0

    def prompts(self, limit: int | None = None) -> list[tuple[list[int], str]]:
        return Dataset.prompts(self._select(self.examples[self.is_desirable], ""), limit)

    def read_prompts(self) -> list[Prompt]:
        return Dataset.read_prompts(self._select(self.examples[self.is_desirable], ""))

    def headline(self) -> str:
        desirable = self.is_desirable.sum()
        return f"{super().headline()}; {desirable:,} desirable, {len(self) - desirable:,} undesirable"


def evenly(items: Any, limit: int | None) -> list[Any]:
    """At most `limit` of the items, spread over all of them."""
    count = len(items) if limit is None else min(limit, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def short_hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=list).encode()).hexdigest()[:32]
