"""Bring OpenAI and ShareGPT conversations into the one form that chat templates expect.

Each key of a message, a part or a call is taken out as it is read. Whatever is left is named in a note.
"""

import itertools
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from kithara_lite.data.readers.cells import as_json, as_list, as_object, as_text, parse_cell, plain
from kithara_lite.data.records import (
    IMAGE,
    BrokenRecord,
    Completion,
    Conversation,
    Message,
    Note,
    excerpt,
    is_missing,
    note_media,
    unused,
)

MAX_MESSAGES = 2000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALLERS = ("function_call", "tool_call")  # speakers whose text is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask")  # on a message or a part: any number
_FLAG_KEYS = ("train", "training", "loss", "masked")  # true or false
_LARGEST_WEIGHT = 1e6
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MEDIA_TYPES = (*_IMAGE_TYPES, "audio", "input_audio", "video", "input_file")
_IMAGE_TAG = "<image>"  # LLaMA-Factory's, in the text

_Part = tuple[str, float | bool | None]  # text, and what `_take_weight` found on it


def read_messages(value: Any, column: str, note: Note) -> list[Message]:
    turns = as_list(value, column)
    if len(turns) > MAX_MESSAGES:
        raise BrokenRecord(f"it has {len(turns):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        what = f"message {number}"
        if isinstance(turn, str) and turn.lstrip().startswith("{"):
            turn = parse_cell(turn, what)
        if not isinstance(turn, Mapping):
            raise BrokenRecord(f"{what} should be an object with a role and content, but is {excerpt(turn)}")
        keys = _keys(turn)
        speaker = str(_take(keys, "role", "from")).strip().lower()
        message = _read_message(speaker, keys, what, note)
        if messages and _continues(messages[-1], message, speaker):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            note("Rows where a tool call joins the assistant's turn before it")
        else:
            messages.append(message)
    return messages


def _continues(earlier: Message, message: Message, speaker: str) -> bool:
    """Whether a message that is only a tool call belongs to the assistant's turn before it."""
    is_bare_call = not message["content"] and set(message) - {"weight"} == {"role", "content", "tool_calls"}
    same_turn = earlier["role"] == "assistant" and earlier.get("weight") == message.get("weight")
    return is_bare_call and same_turn and (speaker in _CALLERS or "tool_calls" in earlier)


def _keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy with lower-case keys and no nulls, which tables add for the keys of other objects."""
    present = [(str(key).strip().lower(), value) for key, value in mapping.items() if not is_missing(value)]
    if len(keys := dict(present)) < len(present):
        raise BrokenRecord(f"two keys differ only in case or spacing: {excerpt(list(mapping))}")
    return keys


def _take(keys: dict[str, Any], *names: str) -> Any:
    return next((keys.pop(name) for name in names if name in keys), None)


def _name_the_rest(keys: dict[str, Any], owner: str, note: Note) -> None:
    note_media(keys, note)
    for key in keys:
        note(unused(f"{owner} key", key))


def _take_weight(keys: dict[str, Any], what: str) -> float | bool | None:
    """A message's or a part's weight in the loss. A bool if it has only a flag, and None if unmarked."""
    marks = {key: plain(keys.pop(key)) for key in _WEIGHT_KEYS + _FLAG_KEYS if key in keys}
    for key, mark in marks.items():
        if key in _FLAG_KEYS and mark not in (0, 1):
            raise BrokenRecord(f"{what} has the {key} {excerpt(mark)}; use 1 or 0, or true or false")
        if not (isinstance(mark, int | float | Decimal) and 0 <= mark <= _LARGEST_WEIGHT):
            raise BrokenRecord(f"{what} has the {key} {excerpt(mark)}; use a number from 0 to a million")
    verdicts = {bool(mark) != (key == "masked") for key, mark in marks.items()}
    weights = {float(mark) for key, mark in marks.items() if key in _WEIGHT_KEYS}
    if len(verdicts) > 1 or len(weights) > 1:
        both = "both as trained and as context" if len(verdicts) > 1 else "with two weights"
        raise BrokenRecord(f"{what} is marked {both}: {marks}. Keep one")
    return next(iter(weights or verdicts), None)


def _read_message(speaker: str, keys: dict[str, Any], what: str, note: Note) -> Message:
    if speaker not in _ROLES:
        raise BrokenRecord(f"{what} has the role {excerpt(speaker)}; use system, user, assistant or tool")
    role, content = _ROLES[speaker], plain(_take(keys, "content", "value"))
    calls = as_list(keys.pop("tool_calls", []), f"{what}'s tool_calls")
    if "function_call" in keys:
        calls.append(keys.pop("function_call"))
    if speaker in _CALLERS:
        parsed = parse_cell(content, what) if isinstance(content, str) else content
        calls, content = calls + (parsed if isinstance(parsed, list) else [parsed]), None
    if role == "tool" and isinstance(content, Mapping | list) and not _is_parts(content):
        content = as_json(content)

    if role == "assistant" and isinstance(content, list) and keys.keys().isdisjoint(REASONING_KEYS):
        thoughts = [part for part in content if isinstance(part, Mapping) and part.get("type") == "thinking"]
        if thoughts:  # Mistral's form
            texts = (
                as_text(one.get("thinking") or one.get("text"), f"{what}'s thinking") for one in thoughts
            )
            keys[REASONING_KEYS[0]], content = "".join(texts), [one for one in content if one not in thoughts]
    weight = _take_weight(keys, what)
    parts, images = ([], []) if calls and content is None else _read_parts(content, what, note)
    message: Message = {"role": role, "content": "".join(text for text, _ in parts)}
    if images:
        if role == "assistant":
            raise BrokenRecord(f"{what} is the assistant's and has an image, which a model can't write")
        message["images"] = images
    if calls:
        if role != "assistant":
            raise BrokenRecord(f"{what} calls a tool, which only the assistant can")
        message["tool_calls"] = [_read_call(call, f"{what}'s tool call", note) for call in calls]
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if key in keys:
            message[key] = as_text(keys.pop(key), f"{what}'s {key}")
    _name_the_rest(keys, "message", note)
    if role == "assistant":
        return message | _what_is_trained(parts, 1 if weight is None else float(weight), bool(calls))
    if weight or any(mark for _, mark in parts):
        note(f"Rows with a {role} turn marked as trained, though only the assistant's turns are")
    return message


def _what_is_trained(parts: list[_Part], weight: float, has_calls: bool) -> Message:
    """The keys "weight" and "pieces", where they are needed. A part's own weight wins over its message's."""

    def weight_of(part: _Part) -> float:
        return weight if part[1] is None else (weight or 1) if part[1] is True else float(part[1])

    runs = itertools.groupby((part for part in parts if part[0]), weight_of)
    pieces = [("".join(text for text, _ in run), own) for own, run in runs]
    weights = {own for _, own in pieces}
    if not any(weights) and not (weight and (has_calls or not pieces)):
        return {"weight": 0}
    weight = weight or max(weights)  # which its calls and its end-of-turn token take
    return ({} if weight == 1 else {"weight": weight}) | ({"pieces": pieces} if weights - {weight} else {})


def _is_parts(result: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not data that happens to be a list."""

    def is_part(item: Any) -> bool:
        keys = {key for key in item if item[key] is not None} if isinstance(item, Mapping) else set()
        if "type" not in keys:
            return keys == {"text"}
        return item["type"] in _MEDIA_TYPES or (
            item["type"] in _TEXT_TYPES and bool(keys & {"text", "value"})
        )

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def _read_parts(content: Any, what: str, note: Note) -> tuple[list[_Part], list[Any]]:
    """The parts as text, and their images. An image is None where the row's column is to give it."""
    if not isinstance(content, list):
        return [(as_text(content, f"{what}'s content"), None)], []
    parts, images = list[_Part](), []
    for part in content:
        if isinstance(part, str):
            parts.append((part, None))
            if len(parts) > 1:
                note("Rows where a message is a list of strings, joined with nothing between")
            continue
        if not isinstance(part, Mapping):
            raise BrokenRecord(f"{what}'s content should be text or text parts, but is {excerpt(content)}")
        keys, name = _keys(part), f"a part of {what}"
        if (kind := keys.pop("type", "image" if "image" in keys else None)) in _IMAGE_TYPES:
            if "base64" in keys:
                keys["url"] = f"data:image/*;base64,{str(keys.pop('base64')).rpartition(',')[2]}"
            images.append(_take(keys, "image", "image_url", "url", "path", "value"))
            parts.append((IMAGE, None))
        elif kind in _TEXT_TYPES:
            parts.append((as_text(_take(keys, "text", "value", "content"), name), _take_weight(keys, name)))
        else:
            raise BrokenRecord(f"{what} has a part of type {excerpt(kind)}; only text and images are read")
        _name_the_rest(keys, "part", note)
    return parts, images


def place_images(messages: list[Message], given: Sequence[Any] | None) -> list[Message]:
    """Put a row's column of images into its messages: in their empty image parts, as TRL does; else at their
    <image> tags, as LLaMA-Factory does; else before the text of the user's first turn. Without such a column
    `given` is None, and a tag is only text."""
    has_parts = any("images" in message for message in messages)
    if given is None and not has_parts:
        return messages
    given, copies = given or (), [dict(message) for message in messages]
    asking = [copy for copy in copies if copy["role"] != "assistant"]
    if not (given or has_parts or any(_IMAGE_TAG in copy["content"] for copy in asking)):
        return messages
    if any(copy["content"].count(IMAGE) != len(copy.get("images", ())) for copy in asking):
        raise BrokenRecord(f"beside an image, its text can't hold the character {IMAGE!a}. Remove that")
    tagged = [] if has_parts else [copy for copy in asking if _IMAGE_TAG in copy["content"]]
    for copy in tagged:
        copy["content"] = copy["content"].replace(_IMAGE_TAG, IMAGE)
        copy["images"] = [None] * copy["content"].count(IMAGE)
    for first in [] if has_parts or tagged else [copy for copy in asking if copy["role"] == "user"][:1]:
        first.update(content=IMAGE * len(given) + first["content"], images=[None] * len(given))
    if (empty := sum(image is None for copy in asking for image in copy.get("images", ()))) != len(given):
        places = f"{_IMAGE_TAG} tag(s)" if tagged else "empty image part(s)"
        raise BrokenRecord(
            f"it has {len(given)} image(s) beside its text, for {empty} {places}. Give one each"
        )
    rest = iter(given)
    for copy in asking:
        if "images" in copy:
            copy["images"] = [next(rest) if image is None else image for image in copy["images"]]
    return copies


def shown(prompt: str, completion: str, given: Sequence[Any] | None) -> Completion:
    """A prompt outside a chat, with its images placed in the same way."""
    [turn] = place_images([{"role": "user", "content": prompt}], given)
    return Completion(turn["content"], completion, turn.get("images", ()))


def images_in(content: Completion | Conversation) -> list[Any]:
    if isinstance(content, Completion):
        return list(content.images)
    return [image for message in content.messages for image in message.get("images", ())]


def count_image_parts(cell: Any) -> int:
    """In a cell that may hold messages, without reading them."""
    turns = cell if isinstance(cell := plain(cell), list) else []
    contents = (plain(turn.get("content", turn.get("value"))) for turn in turns if isinstance(turn, Mapping))
    parts = (part for one in contents if isinstance(one, list) for part in one if isinstance(part, Mapping))
    return sum(part.get("type") in _IMAGE_TYPES or part.get("image") is not None for part in parts)


def _read_call(call: Any, what: str, note: Note) -> dict[str, Any]:
    keys = _keys(as_object(call, what))
    function = _keys(as_object(inner, what)) if (inner := keys.pop("function", None)) else keys
    name = as_text(function.pop("name", None), f"{what}'s name")
    arguments: Mapping[str, Any] = {}
    for place in (function, keys):
        for key in ("arguments", "parameters", "args", "input"):
            # OpenAI keeps the arguments as JSON text, which a template would encode a second time.
            if key in place and not arguments:
                arguments = as_object(plain(place.pop(key)) or {}, f"{what}'s {key}")
    identity = as_text(_take(keys, "id", "call_id") or "", f"{what}'s id")
    keys.pop("type", None)
    _name_the_rest(keys | function, "tool call", note)
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def link_results_to_calls(messages: list[Message]) -> list[Message]:
    """A copy in which calls have ids and results name their call, as some templates need."""
    copies = [dict(message) for message in messages]
    waiting: dict[str, str] = {}
    count = 0
    for message in copies:
        if message["role"] != "tool":
            calls = enumerate(message.get("tool_calls", ()), count + 1)
            named = [{**call, "id": call["id"] or f"call{number:05}"} for number, call in calls]
            if named:
                message["tool_calls"] = named
            waiting, count = {call["id"]: call["function"]["name"] for call in named}, count + len(named)
        elif waiting:
            identity = message.setdefault("tool_call_id", next(iter(waiting)))
            if identity in waiting:
                message.setdefault("name", waiting.pop(identity))
    return copies


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [dict(as_object(tool, "an entry of tools")) for tool in as_list(value, "tools")]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def is_prefill(last: Message) -> bool:
    """Whether a prompt's last turn is the start of the answer, which the model is to continue."""
    return last["role"] == "assistant" and "tool_calls" not in last and not last.get("is_closed")


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}}
