"""Turns with calls and thoughts, and a tokenizer that has a template's tags as tokens."""

import copy
import re

from tests.support.data import make_tokenizer

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
_NAMES = ("weather", "wind")
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Now", "parameters": _PARAMETERS}}
    for name in _NAMES
]
RESULTS = [{"role": "tool", "content": f"{n} knots", "tool_call_id": f"call0000{n}"} for n in (0, 1)]


def said(text, *tools, thought=None):
    """An assistant's turn, which calls the tools of these numbers."""
    functions = {n: {"name": _NAMES[n], "arguments": {"city": "Oslo"}} for n in tools}
    calls = [{"id": f"call0000{n}", "type": "function", "function": one} for n, one in functions.items()]
    extras = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}


def tokenizer_for(template):
    tokenizer = copy.deepcopy(make_tokenizer())
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)
    tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
