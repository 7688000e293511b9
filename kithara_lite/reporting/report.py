"""report.html, the whole run on one page, and the files of held-out answers that its tables are made from."""

import json
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from kithara_lite import __version__, storage
from kithara_lite.parallel.machine import installed_version
from kithara_lite.reporting.events import Callback, RunInfo, Sample, TrainResult, headline, outcome
from kithara_lite.reporting.log import strict_json
from kithara_lite.reporting.next_steps import next_steps
from kithara_lite.reporting.page import Cell, all_charts, escape, grid, html_table, page, paragraph, shortened
from kithara_lite.reporting.records import Record, is_number
from kithara_lite.scoring.answer import message_text, transcript
from kithara_lite.scoring.built_in import OVER_LABELS, labels

_LIBRARIES = ("jax", "jaxlib", "libtpu", "keras", "optax", "orbax-checkpoint", "transformers", "tokenizers")
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to str.splitlines
_ROLLOUT_KEYS = {"prompt", "text", "reward", "rewards", "row", "messages", "finish_reason"}
_ENDINGS = {"length": "cut off at max_new_tokens", "max_turns": "stopped at max_turns"}
_MESSAGES_SHOWN = 40  # of an episode
_IMAGE_BYTES = 2**20  # in each of the page's sections
_STEPS_SHOWN = 6
_ANSWERS_SHOWN = 200
_LABELS_SHOWN = 12
_MISTAKES_A_LABEL = 4

Thumbnails = Callable[[str], Sequence[str]]  # a row's place -> its images, as `data:` addresses


def no_thumbnails(place: str) -> Sequence[str]:
    return ()


class _Album:
    """Puts images above their prompts until they would make the page too large."""

    def __init__(self) -> None:
        self._room = _IMAGE_BYTES

    def cell(self, text: str, images: Sequence[str]) -> Cell:
        self._room -= sum(map(len, images))
        if images and self._room < 0:
            return f"[{len(images)} image(s) left out, to keep this page small]\n{text}"
        return text, images


class Report(Callback):
    def __init__(self, path: storage.PathLike, config_yaml: str) -> None:
        self._path, self._config_yaml = path, config_yaml
        self.best_and_worst: Callable[[], str] = str  # as HTML, of the answers that the run trained on
        self.thumbnails: Thumbnails = no_thumbnails  # of the held-out rows

    def on_start(self, run: RunInfo) -> None:
        self._run = run

    def on_end(self, result: TrainResult) -> None:
        charts = "".join(all_charts(result.history))
        sections = {
            "What to do next": "".join(map(paragraph, next_steps(result, self._run.data))),
            "Curves": charts and f'<div class="charts">{charts}</div>',
            "Most confused labels": confused_labels(result),
            "Held-out answers": answers_table(result, self.thumbnails) or _samples(result.samples),
            "Best and worst answers in training": self.best_and_worst(),
            "Set-up": html_table(self._run.summary),
            "Data": _block("\n".join(self._run.data_summary)),
            "Config": _block(self._config_yaml),
            "Versions": html_table(_versions()),
        }
        summary = {label: text for label, text in outcome(result).items() if label != "Report"}
        title = result.output_dir or "Training run"
        storage.write_whole(self._path, page(title, headline(result), html_table(summary), sections))


def best_and_worst(rollouts: Iterable[Record], thumbnails: Thumbnails = no_thumbnails) -> str:
    """As HTML, the highest and lowest rewarded answers of a few steps spread over the run."""
    ends: dict[int, list[Record]] = {}  # by step, its best and its worst
    for one in rollouts:
        if is_number(one.get("reward")):
            found = [*ends.get(one["step"], ()), {key: one[key] for key in _ROLLOUT_KEYS & one.keys()}]
            ends[one["step"]] = [pick(found, key=itemgetter("reward")) for pick in (max, min)]
    steps = list(ends)
    shown = {steps[n * (len(steps) - 1) // (_STEPS_SHOWN - 1)] for n in range(_STEPS_SHOWN) if steps}
    parts, album = [], _Album()
    for step in sorted(shown):
        parts.append(f"<h3>Step {step:,}</h3>")
        for title, one in zip(("Best", "Worst"), ends[step], strict=True):
            prompt = one["prompt"] if isinstance(one["prompt"], str) else message_text(one["prompt"][-1])
            asked = album.cell(shortened(prompt, 2000), thumbnails(one.get("row", "")))
            parts.append(_sample({title: _rewards(one), "Prompt": asked, **_turns(one)}))
    return "".join(parts)


def _rewards(one: Record) -> str:
    parts = ", ".join(f"{name} {value:.3g}" for name, value in one["rewards"].items() if value is not None)
    ending = _ENDINGS.get(one.get("finish_reason", ""))
    return f"{one['reward']:.3g} ({parts})" + (f", {ending}" if ending else "")


def _turns(one: Record) -> dict[str, str]:
    """An answer, or an episode's messages by their labels. A very long episode loses its middle."""
    if not (messages := one.get("messages")):
        return {"Answer": shortened(one["text"], 2000)}
    cells, half = {}, _MESSAGES_SHOWN // 2
    for number, message in enumerate(messages, 1):
        if half < number <= len(messages) - half:
            cells["..."] = f"{len(messages) - 2 * half:,} more message(s) are in rollouts.jsonl."
            continue
        if reasoning := message.get("reasoning_content") or message.get("thinking"):
            cells[f"{number}. Reasoning"] = reasoning
        who = (
            "Model" if message["role"] == "assistant" else f"Tool {shortened(message.get('name') or '', 24)}"
        )
        cells[f"{number}. {who}"] = message_text(message)
    return {label: shortened(text, 2000) for label, text in cells.items()}


def _samples(samples: Sequence[Sample]) -> str:
    album = _Album()
    return "".join(
        _sample({**one.labelled(), "Prompt": album.cell(one.prompt, one.thumbnails)}) for one in samples
    )


def _block(text: str) -> str:
    return text and f"<pre>{escape(text)}</pre>"


def _sample(cells: Mapping[str, Cell]) -> str:
    return f'<div class="sample">{html_table(cells)}</div>'


def _versions() -> dict[str, str]:
    versions = {"kithara-lite": __version__, "Python": platform.python_version()}
    return versions | {name: version for name in _LIBRARIES if (version := installed_version(name))}


def write_predictions(path: storage.PathLike, predictions: Sequence[Record]) -> None:
    lines = (strict_json(one, ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for one in predictions)
    storage.write_whole(path, "".join(lines))


def read_predictions(path: storage.PathLike) -> list[Record]:
    """The stored answers. A missing or damaged file gives none, since only the report uses them."""
    try:
        records = [json.loads(line) for line in (storage.read_if_there(path) or b"").splitlines()]
        return [one for one in records if one.keys() >= {"prompt", "expected", "text"}]
    except (ValueError, AttributeError):
        return []


def confused_labels(result: TrainResult) -> str:
    """As HTML: the labels that are missed most, and what is said in their place."""
    known = [one for one in result.predictions if one["expected"] is not None]
    if not any(name in one for one in known[:1] for name in OVER_LABELS):
        return ""
    pairs = [labels(one["text"], one["expected"]) for one in known]
    spelling = {given: given or "(nothing)" for given, _ in pairs}
    spelling |= {wanted: one["expected"].strip() for (_, wanted), one in zip(pairs, known, strict=True)}
    totals, mistakes = Counter(wanted for _, wanted in pairs), defaultdict[str, Counter[str]](Counter)
    for given, wanted in pairs:
        if given != wanted:
            mistakes[wanted][given] += 1
    worst = sorted(
        mistakes, key=lambda one: (-max(mistakes[one].values()), -mistakes[one].total(), totals[one], one)
    )
    rows = []
    for wanted in worst[:_LABELS_SHOWN]:
        instead = [
            f"{shortened(spelling[given], 60)}{'' if given in totals else ' *'} ×{count}"
            for given, count in mistakes[wanted].most_common(_MISTAKES_A_LABEL)
        ]
        instead += ["..."] * (len(mistakes[wanted]) > _MISTAKES_A_LABEL)
        missed = f"{mistakes[wanted].total()} of {totals[wanted]}"
        rows.append([shortened(spelling[wanted], 60), missed, "\n".join(instead)])
    about = f"{len(mistakes):,} of the {len(totals):,} labels are missed at least once."
    if strays := sum(given not in totals for given, _ in pairs):
        about += f" A star marks text that is no held-out row's label: {strays:,} of the answers."
    return paragraph(about) + grid(["Expected", "Missed", "Answered instead"], rows) if rows else ""


def answers_table(result: TrainResult, thumbnails: Thumbnails = no_thumbnails) -> str:
    """The held-out answers as HTML, the worst first, and among those the ones that training made worse."""
    names = [name for name in result.metric_names if result.predictions and name in result.predictions[0]]
    if not names:
        return ""
    chosen = result.best_by.removeprefix("-")
    name, sign = (chosen, -1 if result.best_by.startswith("-") else 1) if chosen in names else (names[0], 1)
    earlier = {_key(one): one for one in result.predictions_before}
    pairs = [(earlier.get(_key(one), {}), one) for one in result.predictions]

    def rank(pair: tuple[Record, Record]) -> tuple[bool, float, float]:
        before, after = (one.get(name) for one in pair)
        return after is None, sign * (after or 0), -sign * (before or 0)

    pairs.sort(key=rank)
    scored = [(before.get(name), after[name]) for before, after in pairs if after[name] is not None]
    is_verdict = all(after in (0, 1) for _, after in scored)
    wrong = 0 if sign > 0 else 1
    about = f"From the worst {name} to the best."
    if is_verdict:
        missed = sum(after == wrong for _, after in scored)
        about = f"By {name}, {missed:,} of {len(scored):,} are wrong, and come first."
        if lost := sum(before == 1 - wrong and after == wrong for before, after in scored):
            about += f" {lost:,} of them were right before training, and lead."
    if len(pairs) > _ANSWERS_SHOWN:
        about += f" These are the first {_ANSWERS_SHOWN}; answers/after.jsonl has all {len(pairs):,}."
    has_before, rows, marks, album = any(before for before, _ in pairs), [], [], _Album()
    for before, after in pairs[:_ANSWERS_SHOWN]:
        value = after[name]
        verdict = "-" if value is None else f"{value:.3g}"
        if is_verdict and value is not None:
            verdict = "wrong" if value == wrong else "right"
        answers = [before, after] if has_before else [after]
        prompt = album.cell(
            shortened(_prompt_text(after["prompt"]).strip()), thumbnails(after.get("place", ""))
        )
        rows.append([prompt, shortened((after["expected"] or "").strip()), *map(_said, answers), verdict])
        marks.append(verdict if verdict in ("wrong", "right") else "")
    heads = ["Prompt", "Expected", *["Before"] * has_before, "After", name]
    return paragraph(about) + grid(heads, rows, marks, kind="answers")


def _key(prediction: Record) -> str:
    return json.dumps([prediction["prompt"], prediction["expected"], prediction.get("image_keys")])


def _said(prediction: Record) -> str:
    if not prediction:
        return ""
    is_cut_off = prediction.get("finish_reason") == "length"
    if messages := prediction.get("messages"):
        return shortened(transcript(messages), 2000) + " [cut off]" * is_cut_off
    return (shortened(prediction["text"].strip()) or "(nothing)") + " [cut off]" * is_cut_off


def _prompt_text(prompt: Any) -> str:
    return (
        prompt
        if isinstance(prompt, str)
        else "\n".join(f"{one['role']}: {message_text(one)}" for one in prompt)
    )
