"""The config that `init` writes: a model for this machine, keys for the data, and what the run will take."""

import contextlib
import math
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import psutil

from kithara_lite.config.loading import load_config
from kithara_lite.config.objectives import USUAL_OBJECTIVES
from kithara_lite.config.schema import MeshConfig
from kithara_lite.console import format_bytes, warn
from kithara_lite.data.columns import IMAGE_COLUMNS
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.encoder import SKIPPED
from kithara_lite.data.image_processor import ImageProcessor
from kithara_lite.data.processors import processor_of
from kithara_lite.data.readers.cells import field_name
from kithara_lite.data.readers.image_files import ImageFile
from kithara_lite.data.records import column_key
from kithara_lite.data.survey import Survey
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.peft import lora_from_config, open_model
from kithara_lite.formats.source import ModelSource
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.planning.fitting import capacity_here
from kithara_lite.planning.hardware import hardware_of
from kithara_lite.planning.job import Job, planned_facts
from kithara_lite.planning.layout import choose_layout
from kithara_lite.planning.memory import estimate, with_remat_chosen
from kithara_lite.planning.timing import product_seconds, step_time
from kithara_lite.planning.workload import frozen_tower_flops, read_data
from kithara_lite.scoring.scorers import load_scorers
from kithara_lite.training.spec import RunSpec, resolve_config

# Ungated base models with their parameters. Each has a twin for chat, whose name ends in -Instruct.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": 135e6,
    "HuggingFaceTB/SmolLM2-360M": 362e6,
    "HuggingFaceTB/SmolLM2-1.7B": 1.7e9,
    "Qwen/Qwen2.5-7B": 7.6e9,
}
MODELS_THAT_SEE = {"HuggingFaceTB/SmolVLM-256M-Instruct": 256e6, "HuggingFaceTB/SmolVLM-500M-Instruct": 507e6}
TEACHERS = {  # a larger model with the same tokenizer
    "HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
_METRICS = {
    "labels": ["accuracy", "macro_f1"],
    "numbers": ["number_match"],
    "JSON": ["exact_match", "valid_json"],
    "short answers": ["exact_match", "chrf"],
    "worked solutions": ["number_match"],
    "tool calls": ["tool_call_match"],
    "free text": ["rougeL"],
}
# These need no chat model, whose template would often have more tokens than the example itself.
_WITHOUT_CHAT = ("labels", "numbers", "JSON", "short answers", "plain text")
_SMALL_TEXT, _SMALL_TEXT_ROW, _SHORTEST_ROW = 1_000_000, 512, 256  # characters, then tokens
_EVALUATIONS = 4  # after the first. Enough for the report to see overfitting, and a run that is too short
_CPU_TOKENS_A_SECOND, _CPU_PARAMETERS, _CPU_CORES = 185, 135e6, 2  # as docs/performance.md measured it
_CPU_TOWER_FLOPS = 160e9  # a second, as SmolVLM's frozen tower ran on those cores
_MOST_USEFUL_CORES = 8
_LARGE_EDGE = 10_000  # of an image, in pixels


class Key(NamedTuple):
    value: Any
    why: str = ""


@dataclass(frozen=True)
class Forecast:
    updates: int
    tokens: int  # in all the epochs, prompts included
    memory_bytes: int  # on a device
    device_bytes: int
    seconds: float | None  # of the updates, and of a frozen vision tower's pass
    time_basis: str


def first_config(file: str, found: Survey, model: str | None) -> tuple[dict[str, Key], RunSpec, Forecast]:
    """The settings by their dotted keys, which have been tried on the data, and the run that they make."""
    keys = {
        "model.name": Key(model) if model else suggest_model(found),
        "lora": Key({}, "null trains all weights"),
    }
    tokenizer = ModelSource(keys["model.name"].value).tokenizer()
    entry = [{"path": file, "image_folder": found.image_folder}]  # a test file's images may lie elsewhere
    keys |= {"data.train": Key(entry if found.image_folder else file)} | _format_keys(found, tokenizer)
    keys |= _method_keys(found, keys["model.name"].value)
    if found.kind == "plain text" and found.characters < _SMALL_TEXT:
        keys["data.seq_len"] = Key(_SMALL_TEXT_ROW, "short parts give a small text enough updates")
    if found.has_images and (processor := processor_of(tokenizer)):
        run = _resolve_with_processor(keys, processor)
    else:
        run, _ = _resolve_skipping_broken_rows(keys)
    if (examples := len(run.train.dataset)) > 1:
        # Enough for a rough score, and no more: on small data, each row that isn't trained on counts.
        count = round(min(max(examples / 20, min(examples / 10, 20), 1), 200))
        share = float(f"{count / examples:.2g}")
        keys["data.eval"] = Key(
            share, f"holds out {max(round(share * examples), 1)} examples. Or name a file"
        )
    run, job = _resolve(keys)
    while estimate(job).peak > _device_bytes() and job.seq_len > _SHORTEST_ROW:
        if estimate(replace(job, seq_len=_SHORTEST_ROW)).peak > _device_bytes():
            break  # the model itself is too large, and cutting the data wouldn't help
        keys["data.seq_len"] = Key(job.seq_len // 2, "longer rows wouldn't fit in memory")
        run, job = _resolve(keys)
    longest = int(run.train.dataset.column("length").max())
    keys.setdefault("data.seq_len", Key("auto", f"fits the longest example, which has {longest:,} tokens"))
    if run.held_out:
        keys["train.eval_every"] = Key(math.ceil(run.steps / _EVALUATIONS), f"of {run.steps:,} updates")
        if metrics := _metrics(found, run.held_out.dataset):
            keys["evaluation.metrics"] = Key(metrics, "of the model's own answers to the held-out examples")
    return keys, run, _forecast(run, job)


def suggest_model(found: Survey) -> Key:
    """On a CPU the smallest, as time is the limit. Elsewhere the largest whose 16-bit weights take at most
    half of the devices' memory."""
    if found.kind == "token ids":
        raise UserError("These rows are token ids. Name the model whose tokenizer made them: --model NAME.")
    twin = "-Instruct" * (found.is_conversation or found.kind not in _WITHOUT_CHAT)
    sizes = MODELS_THAT_SEE if found.has_images else {name + twin: size for name, size in MODELS.items()}
    names = [name for name in sizes if found.kind != "prompts alone" or name in TEACHERS] or list(sizes)
    if jax.default_backend() == "cpu":
        return Key(names[0], "small enough for a CPU. A larger model learns more")
    room = jax.device_count() * _device_bytes() / 2
    name = max([names[0], *(one for one in names if 2 * sizes[one] <= room)], key=sizes.__getitem__)
    return Key(name, f"ungated, and fits {jax.device_count()} x {jax.devices()[0].device_kind}")


def _format_keys(found: Survey, tokenizer: Any) -> dict[str, Key]:
    keys, template = {}, str(tokenizer.chat_template or "")
    if found.has_images and not processor_of(tokenizer):
        raise UserError(
            "The data has images, and that model reads only text. Leave out --model for one that sees."
        )
    if found.image_column is not None and column_key(found.image_column) not in IMAGE_COLUMNS:
        keys["data.images"] = Key(str(found.image_column), "the column of images")
    has_prompt = found.is_conversation or bool(found.asking) or found.has_images
    wants_chat = found.is_conversation or (found.kind not in _WITHOUT_CHAT and not found.is_spaced)
    wants_chat = wants_chat or found.has_images  # a model that sees learned to in its chat template
    is_chat = has_prompt and wants_chat and bool(template or found.is_conversation)
    fields = [field_name(column) for column in found.asking]
    lines = [f"{_title(name)}: {{{name}}}" for name in fields]
    answer = None if found.answer is None else field_name(found.answer)
    needs_cue = bool(fields) and not is_chat and not found.is_spaced
    if needs_cue:
        lines.append(f"{_title(answer or 'answer')}:")
    if fields:
        prompt = "\n".join(lines) if len(lines) > 1 else f"{{{fields[0]}}}"
        keys["data.prompt"] = Key(prompt, "braces take a row's columns. Ask in this form afterwards")
    elif answer and found.has_images:
        question = f"What is this image's {answer.replace('_', ' ')}?" + "\n" * (not is_chat)
        keys["data.prompt"] = Key(question, "follows each image. A question of your own may do better")
    if answer:
        keys["data.completion"] = Key(" " * needs_cue + f"{{{answer}}}", "only this is learned")
    if is_chat:
        keys["data.chat"] = Key(True, "examples are turns of a conversation")
    if is_chat and (not template or (found.has_tools and "tool" not in template)):
        name = "chatml" if "<|im_start|>" in template else "plain"
        keys["data.chat_template"] = Key(
            name, "the model's own has no tools" if template else "the model has none"
        )
    return keys


def _resolve_with_processor(keys: dict[str, Key], processor: ImageProcessor) -> RunSpec:
    """Set `model.processor`, since a checkpoint's own settings may give an image many times the tokens that
    it needs. The data is first read with the fewest, which stay if more would make a row too long."""

    def take(arguments: dict[str, Any], why: str = "") -> None:
        keys.pop("model.processor", None)
        keys.update({"model.processor": Key(arguments, why)} if arguments else {})

    take(fewest := processor.economical(_LARGE_EDGE, _LARGE_EDGE, is_slow=True))
    run, _ = _resolve_skipping_broken_rows(keys)
    files = (image.file for image in run.train.dataset.images() if isinstance(image.file, ImageFile))
    height, width = max(((file.height, file.width) for file in files), key=max, default=(1, 1))
    wanted = processor.economical(height, width, is_slow=jax.default_backend() == "cpu")
    take(wanted, f"fewer tokens an image. The largest has {width} x {height} pixels")
    with contextlib.suppress(UserError):
        if wanted == fewest or len(_resolve(keys)[0].train.dataset) == len(run.train.dataset):
            return run
    take(fewest, "with more tokens an image, some rows would be too long")
    return run


def _title(name: str) -> str:
    return (name[:1].upper() + name[1:]).replace("_", " ")


def _method_keys(found: Survey, model: str) -> dict[str, Key]:
    if found.kind == "preference pairs":
        why = "prefer each chosen answer to the rejected one"
        return {"train.objective": Key(USUAL_OBJECTIVES["preference"], why)}
    if found.kind == "unpaired preferences":
        why = "favour the answers labelled true. To predict the label instead, give init --answer"
        return {"train.objective": Key(USUAL_OBJECTIVES["unpaired"], why)}
    if found.kind != "prompts alone":
        return {}
    if model not in TEACHERS:
        raise UserError(
            f"These are prompts with no answers, and no teacher for {model} is known here. Leave out "
            "--model, or start from a recipe: `kithara-lite configs distill` learns from a teacher that you "
            "name, and `kithara-lite configs grpo` from a reward."
        )
    return {
        "train.objective": Key("distill", "there are no answers to learn. With a reward function, use grpo"),
        "distill.teacher": Key(TEACHERS[model], "a larger model with the same tokenizer"),
        "distill.on_policy": Key(True, "the model answers, and the teacher corrects each token"),
    }


def _metrics(found: Survey, held_out: Dataset) -> list[str]:
    """Those for this kind of answer. Training refuses one that applies to no held-out row."""
    scorers = load_scorers(_METRICS.get(found.kind, []), "evaluation.metrics")
    expected = [prompt.expected for prompt in held_out.read_prompts()] if scorers else []
    return [scorer.name for scorer in scorers if any(map(scorer.applies_to, expected))]


def _resolve_skipping_broken_rows(keys: dict[str, Key]) -> tuple[RunSpec, Job]:
    """A few broken rows are left out, with a warning and a key. Many mean that the file is misread."""
    try:
        return _resolve(keys)
    except TemporaryError:
        raise
    except UserError as error:
        problem = str(error).partition("\nTo leave out rows")[0]  # the user has no config to set it in yet
    keys["data.skip_broken"] = Key(True)
    try:
        run, job = _resolve(keys)
    except UserError:
        raise UserError(problem) from None
    broken = run.train.dataset.store.notes.counts.get(SKIPPED, 0)
    if broken > max(len(run.train.dataset) / 10, 1):
        raise UserError(
            f"{problem}\n{broken:,} rows are broken. Mend them, or name another column as --answer."
        )
    warn(f"The config leaves out {broken:,} broken row(s). The first is {problem}")
    keys["data.skip_broken"] = Key(True, f"leaves out {broken:,} broken row(s). `kithara-lite data` says why")
    return run, job


def _resolve(keys: dict[str, Key]) -> tuple[RunSpec, Job]:
    """Read the data and settle the defaults, as `train` would on this machine."""
    config, source = open_model(load_config({name: key.value for name, key in keys.items()}))
    config, train, held_out = read_data(config)
    lora, objective = lora_from_config(config, source.spec), objective_from_config(config)
    facts = planned_facts(config, source.spec, lora)
    run = resolve_config(facts, {}, config=config, objective=objective, train=train, held_out=held_out)
    job = Job.from_config(config, source.spec, lora)
    job = replace(job, seq_len=run.train.dataset.max_seq_len, rows=run.batch.rows, has_auto_batch=True)
    job = job.with_data(run.batch).on(MeshConfig(), jax.device_count(), jax.default_backend())
    if job.platform == "cpu":
        job = replace(job, precision="float32", rows_per_device=run.batch.rows_per_device)
    hardware = hardware_of(jax.devices())
    return run, choose_layout(job, hardware) if hardware else job


def _forecast(run: RunSpec, job: Job) -> Forecast:
    job, train = with_remat_chosen(job, _device_bytes()), run.train.dataset
    tokens = int(train.column("length").sum(dtype="int64")) * int(run.settings.epochs or 1)
    if rollout := run.batch.rollout:
        tokens += run.steps * rollout.answers * rollout.config.max_new_tokens
    tower = frozen_tower_flops(job, train)
    seconds, basis = None, "this kind of device has no model of its speed"
    if hardware := hardware_of(jax.devices()):
        seconds = run.steps * step_time(job, hardware).seconds + product_seconds(tower, job, hardware)
        basis = "modelled from the devices' published speeds, and not measured"
    elif job.platform == "cpu":
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
        cores = min(psutil.cpu_count(), usable, _MOST_USEFUL_CORES)
        # With LoRA, the backward pass costs about as much as one forward pass.
        work = sum(info.size for info in job.spec.weights().values()) * (2 + job.passes_beside) / 2
        seconds = tokens / _CPU_TOKENS_A_SECOND * work / _CPU_PARAMETERS + tower / _CPU_TOWER_FLOPS
        seconds *= _CPU_CORES / cores
        basis = (
            f"scaled to this model and {cores} core(s) from {_CPU_TOKENS_A_SECOND} tokens a second, which "
            f"SmolLM2-135M made on {_CPU_CORES} cores elsewhere"
        )
    if (peak := estimate(job).peak) > _device_bytes():
        warn(
            f"This run needs about {format_bytes(peak)} a device, and here there is "
            f"{format_bytes(_device_bytes())}. `kithara-lite plan` lists hardware and settings that fit."
        )
    return Forecast(run.steps, tokens, peak, _device_bytes(), seconds, basis)


def _device_bytes() -> int:
    return capacity_here(build_mesh(MeshConfig(), jax.devices()))
