"""What a server needs beside the weights: tokenizer, chat template, generation config and a model card."""

import copy
import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kithara_lite.data.chat.template import Template
from kithara_lite.formats.destination import MODEL_CARD
from kithara_lite.formats.source import GENERATION_CONFIG, SENTENCEPIECE, ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.families import portable_config, wrapper_of
from kithara_lite.reporting.records import STDERR, format_score

_LOADERS = {
    "transformers": """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("path/to/this")""",
    "peft": """from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained("path/to/this")
# PEFT keeps the base model's stop tokens, which may not end a turn.
model.generation_config = GenerationConfig.from_pretrained("path/to/this")""",
    "keras-hub": """from keras_hub.models import CausalLM

model = CausalLM.from_preset("path/to/this")""",
}

# For a checkpoint with other towers, where AutoModelForCausalLM may give the text model alone, or nothing.
_WHOLE_LOADERS = {
    "transformers": """from transformers import AutoModelForImageTextToText

model = AutoModelForImageTextToText.from_pretrained("path/to/this")""",
    "peft": """from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, GenerationConfig

base = PeftConfig.from_pretrained("path/to/this").base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), "path/to/this")
# PEFT keeps the base model's stop tokens, which may not end a turn.
model.generation_config = GenerationConfig.from_pretrained("path/to/this")""",
}
_PROCESSOR_FILES = "*processor_config.json"


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_tokenizer(folder: Path, tokenizer: Any, chat_template: Template | None) -> None:
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    # transformers 5 saves two settings in forms that version 4 fails on. Both versions read the older ones.
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", settings)
    # Converters to other formats want the SentencePiece model, which transformers no longer saves.
    original = Path(tokenizer.name_or_path, SENTENCEPIECE)
    if tokenizer.name_or_path and original.is_file():
        shutil.copyfile(original, folder / SENTENCEPIECE)


def copy_processor_files(folder: Path, source: ModelSource) -> None:
    for name in source.folder.names:
        if "/" not in name and fnmatchcase(name, _PROCESSOR_FILES):
            shutil.copyfile(source.folder.fetch(name), folder / name)


def write_generation_config(folder: Path, source: ModelSource, stop_token_ids: tuple[int, ...]) -> None:
    """The base model's settings, stopping also at the tokens that training ended turns with."""
    config = portable_config(source.config)
    settings = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    settings |= source.generation_config
    settings.pop("_from_model_config", None)  # it lets transformers rebuild the file from config.json
    if stops := [int(one) for one in dict.fromkeys((*source.stop_token_ids(), *stop_token_ids))]:
        settings["eos_token_id"] = stops
    write_json(folder / GENERATION_CONFIG, settings)


def write_model_card(
    folder: Path,
    source: ModelSource,
    lora: LoraSpec | None,
    library: str,
    prompt_format: Mapping[str, Any] | None = None,
    adapter_apart: bool = False,
    with_towers: bool = False,
    scores: Mapping[str, Any] | None = None,
    remark: str = "",
) -> None:
    """With `adapter_apart`, the folder holds the base model, and the adapter is in `adapter/`."""
    hub_id = source.folder.hub_id
    base = hub_id or Path(source.name).name  # a shared card shouldn't show a local path
    method = "All of its text model was trained." if with_towers else "All of its weights were trained."
    if lora:
        where = "" if library == "peft" else ", and is merged into the weights"
        where = ", and is in `adapter/`. The weights here are the base model's" if adapter_apart else where
        method = (
            f"{'rsLoRA' if lora.rslora else 'LoRA'} of rank {lora.rank} and alpha {lora.alpha:g} was trained "
            f"on {', '.join(lora.targets)}{where}."
        )
    is_whole = wrapper_of(source.config) and (with_towers or library == "peft")
    loader = (_LOADERS | _WHOLE_LOADERS if is_whole else _LOADERS)[library]
    lines = [
        "---",
        *([f"base_model: {hub_id}"] if hub_id else []),
        f"library_name: {library}",
        "pipeline_tag: text-generation",
        "tags: [kithara-lite]",
        "---",
        f"# A fine-tune of {base}\n",
        f"Made with kithara-lite. {method} The base model's licence applies.\n",
        *([f"{remark}\n"] if remark else []),
        f"```python\n{loader}",
        *(['model.load_adapter("path/to/this/adapter")'] if adapter_apart else []),
        "```\n",
    ]
    if prompt_format:  # indented, since a template could close a fence
        settings = [f"    {key}: {json.dumps(one, ensure_ascii=False)}" for key, one in prompt_format.items()]
        lines += ["Ask it as it was trained. Names in braces stand for a row's columns.\n", *settings, ""]
    if scores:
        figures = [
            f"    {' '.join(name.split())}: {format_score(dict(scores), name)}"
            for name in scores
            if not name.endswith(STDERR)
        ]
        spread = " A metric is of greedy answers, ± its standard error." * (len(figures) < len(scores))
        lines += [
            f"Measured on the held-out data, on the weights as they were trained.{spread}\n",
            *figures,
            "",
        ]
    (folder / MODEL_CARD).write_text("\n".join(lines), encoding="utf-8")
