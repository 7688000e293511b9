"""Between what a user hands to `generate` and token ids, as training would have made them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.console import warn
from kithara_lite.data.chat.messages import read_tools
from kithara_lite.data.chat.template import ChatTemplate, Template, find_template
from kithara_lite.data.encoder import check_unicode
from kithara_lite.data.prompts import Preamble
from kithara_lite.data.readers.cells import fill_template
from kithara_lite.data.records import BrokenRecord, Conversation, excerpt
from kithara_lite.data.tokenizer import opening_ids
from kithara_lite.errors import UserError

DEFAULT_NEW_TOKENS = 100
MOST_NEW_TOKENS = 131_072


@dataclass(frozen=True)
class TextCodec:
    tokenizer: Callable[[], Any]  # not called for ids in and ids out, so a model needn't have one
    data: DataConfig
    trained_template: Template | None = None
    preamble: Preamble = field(default_factory=Preamble)
    stop: tuple[str, ...] = ()  # an answer ends before the first of these

    def asking(self, chat: bool, system: str | None, tools: Any, stop: str | Sequence[str] | None) -> Self:
        """With a user's settings. A tool is a JSON schema, or a function with type hints and a docstring."""
        stops = tuple(stop) if isinstance(stop, list | tuple) else () if stop is None else (stop,)
        if not all(isinstance(one, str) and one for one in stops):
            raise UserError(f"stop is {excerpt(stop)}. Give text that isn't empty, or a list of such.")
        if not isinstance(system, str | None):
            raise UserError(f"system is {excerpt(system)}. Give the system message's text.")
        preamble = Preamble(system, None if tools is None else _tool_schemas(tools))
        data = self.data.model_copy(update={"chat": True}) if chat or preamble != Preamble() else self.data
        return replace(self, data=data, preamble=preamble, stop=stops)

    def encode(self, inputs: Any, chat: bool) -> list[list[int]]:
        """One prompt or a list of them, each a string, a list of messages or a list of ids."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        if not isinstance(inputs, str | Mapping) and not (isinstance(inputs, list | tuple) and inputs):
            raise UserError(
                "generate takes a string, a list of messages or of token ids, a dict of columns, or a list "
                "of those."
            )
        chat = chat or self.preamble != Preamble()
        is_single = isinstance(inputs, str | Mapping) or _is_token_or_message(inputs[0])
        prompts = [self._encode_one(prompt, chat) for prompt in ([inputs] if is_single else inputs)]
        if not all(prompts):
            raise UserError("A prompt is empty, and this tokenizer has no start token. Give it some text.")
        return prompts

    def decode(
        self, prompt: list[int], answer: list[int], strip_prompt: bool, skip_special_tokens: bool
    ) -> str:
        def text(ids: list[int]) -> str:
            return self.tokenizer().decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False)

        # Decoded alone, an answer could lose the space that it starts with.
        whole, start = text(prompt + answer), text(prompt)
        if not whole.startswith(start):
            return self._before_stop(text(answer)) if strip_prompt else whole
        return ("" if strip_prompt else start) + self._before_stop(whole[len(start) :])

    def stops_after(self) -> Callable[[list[int]], bool] | None:
        """Whether an answer's latest token completes a stop string."""
        if not self.stop:
            return None
        lead, plain = self.tokenizer().encode("a", add_special_tokens=False), replace(self, stop=())
        reach = max(len(one.encode(errors="replace")) for one in self.stop)  # a token has a byte at least

        def check(answer: list[int]) -> bool:
            end = plain.decode(lead, answer[-reach - 1 :], strip_prompt=True, skip_special_tokens=False)
            return any(one in end for one in self.stop)

        return check

    @property
    def template(self) -> Template | None:
        trained = None if self.data.chat_template else self.trained_template
        return trained or find_template(self.tokenizer(), self.data.chat_template)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer(), self.template, self.data.chat_template_args)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(one) for one in self.stop if one in text), default=None)]

    def _encode_one(self, prompt: Any, chat: bool) -> list[int]:
        try:
            check_unicode(json.dumps([prompt, self.preamble], ensure_ascii=False, default=str))
        except BrokenRecord as error:
            raise UserError(f"Can't answer a prompt: {error}.") from None
        if isinstance(prompt, Mapping):
            if not self.data.prompt:
                raise UserError("The model has no prompt template to fill with columns. Give it the prompt.")
            prompt, chat = fill_template(self.data.prompt, prompt), chat or bool(self.data.chat)
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            opening, ids = (
                opening_ids(self.tokenizer()),
                self.tokenizer().encode(prompt, add_special_tokens=False),
            )
            return ids if ids[: len(opening)] == opening else opening + ids
        if len(prompt) and isinstance(prompt[0], Mapping):
            messages, tools, _ = self.preamble.before(Conversation(list(prompt)), warn)
            return self.chat_template.prompt_ids(messages, tools)
        if chat:
            raise UserError(
                "chat, system and tools go into the chat template. Token ids are used as they are."
            )
        return [int(token) for token in prompt]


def _tool_schemas(tools: Any) -> list[dict[str, Any]] | None:
    from transformers.utils import chat_template_utils as hub

    try:
        if isinstance(tools, list | tuple):
            tools = [hub.get_json_schema(tool) if callable(tool) else tool for tool in tools]
        schemas = read_tools(tools)
    except (BrokenRecord, hub.DocstringParsingException, hub.TypeHintParsingException) as error:
        raise UserError(f"Can't use the tools: {str(error).rstrip('.')}.") from None
    for number, tool in enumerate(schemas or (), 1):
        if not (isinstance(tool["function"], Mapping) and tool["function"].get("name")):
            raise UserError(f"Tool {number} has no name. Give each a name, a description and parameters.")
    return schemas


def _is_token_or_message(item: Any) -> bool:
    return isinstance(item, int | np.integer) or (
        isinstance(item, Mapping) and bool({"role", "from"} & {*item})
    )


def answer_limits(
    prompts: Sequence[list[int]], max_length: int | None, max_new_tokens: int | None, context: int
) -> list[int]:
    """How many tokens may follow each prompt."""
    if max_length is None:
        limits = [new_token_limit(max_new_tokens)] * len(prompts)
    elif max_new_tokens is not None:
        raise UserError("Give max_length or max_new_tokens, not both.")
    elif max_length <= (longest := max(map(len, prompts))):
        raise UserError(f"max_length is {max_length}, and a prompt already has {longest} tokens. Raise it.")
    else:
        limits = [new_token_limit(max_length - len(prompt)) for prompt in prompts]
    pairs = enumerate(zip(prompts, limits, strict=True), 1)
    return [within_context(prompt, limit, context, f"Prompt {number}") for number, (prompt, limit) in pairs]


def new_token_limit(asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= MOST_NEW_TOKENS:
        raise UserError(f"An answer can have from 1 to {MOST_NEW_TOKENS:,} new tokens, not {asked:,}.")
    return asked or DEFAULT_NEW_TOKENS


def within_context(prompt: Sequence[int], limit: int, context: int, what: str) -> int:
    """The limit, or less if the model's context ends first."""
    if len(prompt) >= context:
        raise UserError(
            f"{what} has {len(prompt):,} tokens, and the model's context of {context:,} "
            "(max_position_embeddings) must hold the answer too. Shorten it."
        )
    return min(limit, context - len(prompt))
