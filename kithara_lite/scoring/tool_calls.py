"""Find the tool calls in an answer's text, in the forms that chat templates write them."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_NAME = r"([\w.-]+)"
_XML_CALL = re.compile(rf"<function={_NAME}>(.*?)</function>", re.DOTALL)  # Qwen 3.5, Llama 3.1
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)
_GEMMA_CALL = re.compile(rf"call:{_NAME}(\{{.*?\}})\s*(?:<tool_call\|>|$)", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_NAME_BEFORE_JSON = re.compile(  # gpt-oss, Ministral
    rf"(?:to=functions\.{_NAME}[^{{]*?<\|message\|>|\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])\s*$"
)
_OBJECT_START = re.compile(r'\{\s*["}]')
_BEFORE_A_CALL = ("<tool_call>", "<|tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", "Call:")
_AFTER_A_CALL = re.compile(r"[\s,\]]*(?:</tool_call>)?")
_PYTHON_VALUE = re.compile(r"True|False|None|[\[{].*", re.DOTALL)

Arguments = Collection[tuple[str, str]]  # each is a function's name and an argument's


class Call(NamedTuple):
    name: str
    arguments: Any
    span: tuple[int, int]  # in the text
    is_marked: bool = True  # as a call. Otherwise it is bare JSON, with a name and arguments

    def spelled(self) -> str:
        """The call as canonical JSON, which is the same whatever form it was written in."""
        return json.dumps({"name": self.name, "arguments": self.arguments}, sort_keys=True)


def find_calls(text: str, texts: Arguments = ()) -> list[Call]:
    """The calls in a text. `texts` names the string arguments: XML writes "90210" and 90210 alike."""
    calls = [
        Call(one[1], _xml_arguments(one[1], one[2], texts), one.span()) for one in _XML_CALL.finditer(text)
    ]
    calls = calls or [
        Call(one[1], _gemma_arguments(one[2]), one.span()) for one in _GEMMA_CALL.finditer(text)
    ]
    return calls or list(_json_calls(text))


def without_calls(text: str, calls: Sequence[Call]) -> str:
    """The text around these calls of it, without the tags that enclose them."""
    pieces, position = [], 0
    for start, end in dict.fromkeys(call.span for call in calls):
        before = text[position:start].rstrip("[ \n")
        pieces.append(
            next((before.removesuffix(tag) for tag in _BEFORE_A_CALL if before.endswith(tag)), before)
        )
        position = closing.end() if (closing := _AFTER_A_CALL.match(text, end)) else end
    return "\n".join(filter(None, map(str.strip, [*pieces, text[position:]]))) if calls else text


def text_arguments(tools: Sequence[Mapping[str, Any]]) -> Arguments:
    """The arguments that the tools' JSON schemas allow to be strings."""

    def field(schema: Any, key: str) -> Any:
        return schema.get(key) if isinstance(schema, Mapping) else None

    def may_be_text(schema: Any) -> bool:
        choices = field(schema, "anyOf") or field(schema, "oneOf") or ()
        return "string" in str(field(schema, "type")) or any(map(may_be_text, choices))

    found = set()
    for function in (tool["function"] for tool in tools):
        if isinstance(properties := field(field(function, "parameters"), "properties"), Mapping):
            found |= {(function.get("name"), key) for key, one in properties.items() if may_be_text(one)}
    return found


def _json_calls(text: str) -> Iterator[Call]:
    position = 0
    while start := _OBJECT_START.search(text, position):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
            continue
        if named := _NAME_BEFORE_JSON.search(text, position, start.start()):
            yield Call(named[1] or named[2], value, (named.start(), end))
        else:
            is_marked = text[position : start.start()].rstrip("[ \n").endswith(_BEFORE_A_CALL)
            yield from (Call(*one, (start.start(), end), is_marked) for one in _calls_in(value))
        position = end


def _calls_in(value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        return
    if isinstance(value.get("name"), str) and (key := {"arguments", "parameters"} & value.keys()):
        yield value["name"], _parsed(value[min(key)])
    for inner in value["tool_calls"] if isinstance(value.get("tool_calls"), list) else []:
        yield from _calls_in(inner)
    yield from _calls_in(value.get("function"))


def _xml_arguments(name: str, body: str, texts: Arguments) -> Any:
    written = {key: value.removeprefix("\n").removesuffix("\n") for key, value in _XML_ARGUMENT.findall(body)}
    arguments = {key: value if (name, key) in texts else _typed(value) for key, value in written.items()}
    return arguments or _parsed(body.strip() or "{}")


def _typed(text: str) -> Any:
    """Templates print some values as JSON, and others, such as True, as Python does."""
    if (value := _parsed(text)) is text and _PYTHON_VALUE.fullmatch(text.strip()):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return _parsed(json.dumps(ast.literal_eval(text.strip())))
    return value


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
