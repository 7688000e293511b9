"""The forms of one conversation that different chat templates insist on."""

from collections.abc import Iterator
from typing import Any

from kithara_lite.data.cells import as_json
from kithara_lite.data.records import Message


def dialects(messages: list[Message]) -> Iterator[tuple[list[Message], str | None]]:
    """The conversation as it is, and then in the other forms that some templates insist on."""
    forms: list[tuple[list[Message], str | None]] = [(messages, None)]
    if [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, user, *rest = messages
        joined = {**user, "content": f"{system['content']}\n\n{user['content']}"}
        forms.append(([joined, *rest], "Rows whose system turn joins the user's, as the template has none"))
    for form, remark in forms:
        yield form, remark
        if any("tool_calls" in message for message in form):
            yield _with_short_ids(form), remark
            yield [_with_text_arguments(message) for message in form], remark


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""
    short: dict[str, str] = {}

    def shorten(identity: str) -> str:
        return short.setdefault(identity, f"call{len(short) + 1:05}")

    copies = [dict(message) for message in messages]
    for copy in copies:
        if "tool_calls" in copy:
            copy["tool_calls"] = [{**call, "id": shorten(call["id"])} for call in copy["tool_calls"]]
        if "tool_call_id" in copy:
            copy["tool_call_id"] = shorten(copy["tool_call_id"])
    return copies


def _with_text_arguments(message: Message) -> Message:
    """DeepSeek's templates take the arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        with_function(call, arguments=as_json(call["function"]["arguments"]))
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}}
