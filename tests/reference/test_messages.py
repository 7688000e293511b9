"""What the families' own templates write of a turn is parsed as TRL's `parse_response` parses it."""

from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import add_response_schema, parse_response

from kithara_lite import SFTDataset
from kithara_lite.data.tokenizer import decode
from tests.support.conversations import said, tokenizer_for

SCHEMA = {"type": "object", "properties": {"pin": {"type": "string"}, "twice": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "open", "description": "A door", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "open", "arguments": {"pin": "42", "twice": True}}}
TURNS = {
    "an answer": said("Yes.", thought="Hmm."),
    "a call": said("", thought="Ask.") | {"tool_calls": [CALL]},
}


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_an_answer_is_parsed_as_in_trl(name, turn):
    template = Path(trl.__file__).parent.joinpath("chat_templates", f"{name}.jinja").read_text()
    tokenizer = add_response_schema(tokenizer_for(template))
    row = {"messages": [{"role": "user", "content": "Open?"}, TURNS[turn]], "tools": TOOLS}
    dataset = SFTDataset([row], tokenizer, max_seq_len=4096, chat_template_args={"enable_thinking": True})
    [prompt], whole = dataset.read_prompts(), dataset.store[0].tokens.tolist()
    last = max(place for place, token in enumerate(whole) if token in dataset.stop_token_ids)
    ids = whole[len(prompt.ids) : last + 1]

    theirs = parse_response(tokenizer, ids, prefix=prompt.ids, tools=TOOLS)
    assert theirs["content"] == TURNS[turn]["content"]
    assert prompt.answered(decode(tokenizer, ids[:-1]), ids, False).message == theirs
