"""Bring OpenAI and ShareGPT conversations into the one form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from kithara_lite.data.json_reader import TypedFloat, parse_json
from kithara_lite.data.records import BrokenRecord, Message, excerpt

MAX_MESSAGES = 2000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def as_text(value: Any, what: str) -> str:
    """A cell as it was typed. Numbers and truth values are answers too."""
    if isinstance(value, str):
        return value
    if isinstance(value, TypedFloat):
        return value.spelling
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or value != value:
        raise BrokenRecord(f"{what} has no value")
    if isinstance(value, Mapping | list | tuple | bytes):
        raise BrokenRecord(f"{what} should be text, but is {excerpt(value)}")
    return str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also when a table holds it as JSON text or as an array."""
    if isinstance(value, str):
        value = _parse_inner_json(value, what) if value.strip() else []
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise BrokenRecord(f"{what} should be a list, but is {excerpt(value)}")
    return list(value)


def _parse_inner_json(text: str, what: str) -> Any:
    try:
        return parse_json(text)
    except BrokenRecord as error:
        raise BrokenRecord(f"in {what}, {error}") from None


def _as_object(value: Any, what: str) -> Mapping[str, Any]:
    value = _parse_inner_json(value, what) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise BrokenRecord(f"{what} should be an object, but is {excerpt(value)}")
    return value


def read_messages(value: Any, column: str) -> list[Message]:
    turns = as_list(value, column)
    if len(turns) > MAX_MESSAGES:
        raise BrokenRecord(f"it has {len(turns):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = [_read_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]
    _link_results_to_calls(messages)
    return messages


def _read_message(turn: Any, what: str) -> Message:
    if not isinstance(turn, Mapping):
        raise BrokenRecord(f"{what} should be an object with a role and content, but is {excerpt(turn)}")
    # Parquet gives every message the keys of all the others, as nulls.
    turn = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise BrokenRecord(f"{what} has the role {excerpt(speaker)}; use system, user, assistant or tool")
    role, content = _ROLES[speaker], turn.get("content", turn.get("value"))
    calls = as_list(turn.get("tool_calls", []), f"{what}'s tool_calls")
    if "function_call" in turn:
        calls.append(turn["function_call"])
    if speaker == "function_call":
        parsed = _parse_inner_json(content, what) if isinstance(content, str) else content
        calls, content = parsed if isinstance(parsed, list) else [parsed], None
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)

    message: Message = {"role": role, "content": "" if calls and content is None else _content(content, what)}
    if calls:
        if role != "assistant":
            raise BrokenRecord(f"{what} calls a tool, which only the assistant can")
        message["tool_calls"] = [_read_call(call, f"{what}'s tool call") for call in calls]
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if key in turn:
            message[key] = as_text(turn[key], f"{what}'s {key}")
    weight = next((turn[key] for key in ("weight", "train", "loss") if key in turn), 1)
    if weight not in (0, 1):
        raise BrokenRecord(f"{what} has the weight {excerpt(weight)}; use 1, or 0 for context")
    return message if weight else {**message, "weight": 0}


def _content(content: Any, what: str) -> str:
    content = content.tolist() if hasattr(content, "tolist") else content
    if not isinstance(content, list):
        return as_text(content, f"{what}'s content")
    texts = []
    for part in content:
        if isinstance(part, Mapping):
            if part.get("type") not in (None, "text", "input_text", "output_text"):
                raise BrokenRecord(f"{what} has a part of type {excerpt(part['type'])}; only text is trained")
            part = part.get("text")
        texts.append(as_text(part, f"a part of {what}"))
    return "".join(texts)


def _read_call(call: Any, what: str) -> dict[str, Any]:
    call = _as_object(call, what)
    function = _as_object(call.get("function") or call, what)
    # OpenAI keeps the arguments as JSON text, which a template would encode a second time.
    arguments = _as_object(function.get("arguments") or {}, f"{what}'s arguments")
    name = as_text(function.get("name"), f"{what}'s name")
    identity = as_text(call["id"], f"{what}'s id") if call.get("id") else None
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _link_results_to_calls(messages: list[Message]) -> None:
    """Some templates need the ids and names that the older formats don't have."""
    waiting: dict[str, str] = {}
    count = 0
    for message in messages:
        if message["role"] != "tool":
            waiting = {}
        for call in message.get("tool_calls", ()):
            count += 1
            call["id"] = call["id"] or f"call{count:05}"
            waiting[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and waiting:
            identity = message.setdefault("tool_call_id", next(iter(waiting)))
            if identity in waiting:
                message.setdefault("name", waiting.pop(identity))


def read_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    tools = [dict(_as_object(tool, f"an entry of {column}")) for tool in as_list(value, column)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
