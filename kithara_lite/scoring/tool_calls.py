"""Find the tool calls in an answer's text, in the forms that chat templates write them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_NAME = r"([\w.-]+)"
_XML_CALL = re.compile(rf"<function={_NAME}>(.*?)</function>", re.DOTALL)  # Qwen 3.5, Llama 3.1
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)
_GEMMA_CALL = re.compile(rf"call:{_NAME}(\{{.*?\}})\s*(?:<tool_call\|>|$)", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_NAME_BEFORE_JSON = re.compile(  # gpt-oss, Ministral
    rf"(?:to=functions\.{_NAME}[^{{]*?<\|message\|>|\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])\s*$"
)
_OBJECT_START = re.compile(r'\{\s*["}]')


def find_calls(text: str) -> list[tuple[str, str]]:
    """Each call's name, and its arguments in one spelling."""
    calls = [(name, _xml_arguments(body)) for name, body in _XML_CALL.findall(text)]
    calls = calls or [(name, _gemma_arguments(body)) for name, body in _GEMMA_CALL.findall(text)]
    return [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in calls or _json_calls(text)]


def _json_calls(text: str) -> Iterator[tuple[str, Any]]:
    position = 0
    while start := _OBJECT_START.search(text, position):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
            continue
        if named := _NAME_BEFORE_JSON.search(text, position, start.start()):
            yield named[1] or named[2], value
        else:
            yield from _calls_in(value)
        position = end


def _calls_in(value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        return
    if isinstance(value.get("name"), str) and (key := {"arguments", "parameters"} & value.keys()):
        yield value["name"], _parsed(value[min(key)])
    for inner in value["tool_calls"] if isinstance(value.get("tool_calls"), list) else []:
        yield from _calls_in(inner)
    yield from _calls_in(value.get("function"))


def _xml_arguments(body: str) -> Any:
    arguments = {key: _parsed(value.strip("\n")) for key, value in _XML_ARGUMENT.findall(body)}
    return arguments or _parsed(body.strip() or "{}")


def _gemma_arguments(body: str) -> Any:
    """JSON, but with bare keys and quotes of its own."""
    pieces = body.split(_GEMMA_QUOTE)
    pieces[::2] = [re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return _parsed("".join(pieces))


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(value) if isinstance(value, str) else value
    return value


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


_DECODER = json.JSONDecoder(parse_float=_whole_if_it_is)  # 2.0 and 2 are the same argument
