"""Between what a user hands to `generate` and token ids, as training would have made them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.data.chat import ChatTemplate, find_template
from kithara_lite.data.records import BrokenRecord
from kithara_lite.data.tokenizer import opening_ids
from kithara_lite.errors import UserError

DEFAULT_NEW_TOKENS = 100
MOST_NEW_TOKENS = 131_072


@dataclass(frozen=True)
class TextCodec:
    tokenizer: Callable[[], Any]  # not called for ids in and ids out, so a model needn't have one
    data: DataConfig
    trained_template: str | None = None

    def encode(self, inputs: Any, chat: bool) -> list[list[int]]:
        """One prompt or a list of them, each a string, a list of messages or a list of ids."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        if not isinstance(inputs, str) and not (isinstance(inputs, list | tuple) and inputs):
            raise UserError(
                "generate takes a string, a list of messages or of token ids, or a list of those."
            )
        is_single = isinstance(inputs, str) or isinstance(inputs[0], int | np.integer | Mapping)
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
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            opening, ids = (
                opening_ids(self.tokenizer()),
                self.tokenizer().encode(prompt, add_special_tokens=False),
            )
            return ids if ids[: len(opening)] == opening else opening + ids
        if len(prompt) and isinstance(prompt[0], Mapping):
            return self.tokenizer().encode(self._render(list(prompt)), add_special_tokens=False)
        if chat:
            raise UserError("chat=True wraps text in the chat template. Token ids are used as they are.")
        return [int(token) for token in prompt]

    def _render(self, messages: list[Any]) -> str:
        template = self.trained_template or find_template(self.tokenizer(), self.data.chat_template)
        try:
            return ChatTemplate(self.tokenizer(), template, self.data.chat_template_args).render(
                messages, ask=True
            )
        except BrokenRecord as error:
            raise UserError(f"Can't answer this conversation: {error}.") from None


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
