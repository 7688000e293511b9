"""Tell a model's reasoning from what it says, in the forms that chat templates mark it."""

import re

_OPENINGS = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis<|message|>")
_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)))
_CLOSING = re.compile(r"</think>|\[/THINK\]|<channel\|>")
# Harmony, gpt-oss's format, is a series of messages, each with a header that names its channel.
_HARMONY_START = re.compile(r"\s*(?:to=\S+?\s*)?<\|channel\|>")
_HARMONY_BREAK = re.compile(r"<\|(?:end|call|return)\|>")


def marks_reasoning(text: str) -> bool:
    """Whether a text, such as a chat template's source, has any mark of reasoning."""
    return bool(_OPENING.search(text) or _CLOSING.search(text))


def open_reasoning(prompt_end: str, prefill: str = "") -> str:
    """The reasoning that a prompt leaves open, from its mark: in its last words, or in a begun answer."""
    if found := _OPENING.search(unclosed := _CLOSING.split(prefill)[-1]):
        return unclosed[found.start() :]
    mark = next((one for one in _OPENINGS if prompt_end.rstrip().endswith(one)), None)
    return prompt_end[prompt_end.rindex(mark) :] if mark else ""


def is_harmony(text: str) -> bool:
    return bool(_HARMONY_START.match(text))


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the rest, which keeps its tool calls. Reasoning that never ends leaves no rest."""
    if is_harmony(text):
        return _split_channels(text)
    *thoughts, rest = _CLOSING.split(text)
    if _OPENING.match(rest.lstrip()):
        thoughts, rest = [*thoughts, rest], ""
    return _OPENING.sub("", "".join(thoughts)).strip(), rest.lstrip() if thoughts else rest


def after_reasoning(text: str, prompt_end: str = "") -> str:
    """What an answer says, whether it or the prompt's last words opened the reasoning."""
    return split_reasoning(open_reasoning(prompt_end) + text)[1]


def _split_channels(text: str) -> tuple[str, str]:
    """Commentary to the user counts as the answer only where no final message follows."""
    channels: dict[str, list[str]] = {"analysis": [], "commentary": [], "final": []}
    calls = []
    for message in _HARMONY_BREAK.split(text):
        header, has_body, body = message.partition("<|message|>")
        if has_body and "to=" in header:
            calls.append(message[header.index("to=") :])
        elif has_body:
            channels[next((one for one in channels if f"<|channel|>{one}" in header), "final")].append(body)
    said = channels["final"][-1:] or channels["commentary"]
    return "\n".join(channels["analysis"]).strip(), "\n".join(said + calls)
