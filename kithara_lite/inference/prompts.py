"""Between what a user hands to `generate` and token ids, as training would have made them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.data.chat import ChatTemplate, Template, find_template
from kithara_lite.data.columns import fill_template
from kithara_lite.data.tokenizer import opening_ids
from kithara_lite.errors import UserError

DEFAULT_NEW_TOKENS = 100
MOST_NEW_TOKENS = 131_072


@dataclass(frozen=True)
class TextCodec:
    tokenizer: Callable[[], Any]  # not called for ids in and ids out, so a model needn't have one
    data: DataConfig
    trained_template: Template | None = None

    def encode(self, inputs: Any, chat: bool) -> list[list[int]]:
        """One prompt or a list of them, each a string, a list of messages or a list of ids."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        if not isinstance(inputs, str | Mapping) and not (isinstance(inputs, list | tuple) and inputs):
            raise UserError(
                "generate takes a string, a list of messages or of token ids, a dict of columns, or a list "
                "of those."
            )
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
        whole, start = text(prompt + answer), text(prompt) if strip_prompt else ""
        return whole.removeprefix(start) if whole.startswith(start) else text(answer)

    def _encode_one(self, prompt: Any, chat: bool) -> list[int]:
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
            return self._chat_template().prompt_ids(list(prompt))
        if chat:
            raise UserError("chat=True wraps text in the chat template. Token ids are used as they are.")
        return [int(token) for token in prompt]

    def _chat_template(self) -> ChatTemplate:
        template = None if self.data.chat_template else self.trained_template
        template = template or find_template(self.tokenizer(), self.data.chat_template)
        return ChatTemplate(self.tokenizer(), template, self.data.chat_template_args)


def _is_token_or_message(item: Any) -> bool:
    return isinstance(item, int | np.integer) or (
        isinstance(item, Mapping) and bool({"role", "from"} & {*item})
    )


def answer_limits(
    prompts: Sequence[list[int]], max_length: int | None, max_new_tokens: int | None
) -> list[int]:
    """How many tokens may follow each prompt."""
    if max_length is None:
        limits = [DEFAULT_NEW_TOKENS if max_new_tokens is None else max_new_tokens] * len(prompts)
    elif max_new_tokens is not None:
        raise UserError("Give max_length or max_new_tokens, not both.")
    elif max_length <= (longest := max(map(len, prompts))):
        raise UserError(f"max_length is {max_length}, and a prompt already has {longest} tokens. Raise it.")
    else:
        limits = [max_length - len(prompt) for prompt in prompts]
    if not 1 <= max(limits) <= MOST_NEW_TOKENS:
        raise UserError(f"An answer can have from 1 to {MOST_NEW_TOKENS:,} new tokens, not {max(limits):,}.")
    return limits
