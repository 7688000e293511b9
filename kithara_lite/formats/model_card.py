"""An export's README: what was trained, how to load and ask it, and how it scored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kithara_lite.formats.source import CONSTRAINT, ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.families import wrapper_of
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


def model_card(
    source: ModelSource,
    lora: LoraSpec | None,
    library: str,
    *,
    with_towers: bool,
    adapter_apart: bool,
    remark: str,
    prompt_format: Mapping[str, Any],
    constraint: Mapping[str, Any],
    scores: dict[str, Any],
) -> str:
    """With `adapter_apart`, the folder holds the base model, and the adapter is in `adapter/`."""
    hub_id, vision = source.folder.hub_id, source.spec.vision
    base = hub_id or Path(source.name).name  # a shared card shouldn't show a local path
    method = "All of its text model was trained." if with_towers else "All of its weights were trained."
    if lora:
        where = "" if library == "peft" else ", and is merged into the weights"
        if adapter_apart:
            where = ", and is in `adapter/`. The weights here are the base model's"
        name = "rs" * lora.rslora + ("DoRA" if lora.dora else "LoRA")
        kind = f"{name} of rank {lora.rank} and alpha {lora.alpha:g}"
        method = f"{kind} was trained on {', '.join(lora.targets)}{where}."
    if stages := vision and vision.trained_stages:
        method += f" The vision {' and the '.join(stages)} {'were' if stages[1:] else 'was'} trained too."
    is_whole = wrapper_of(source.config) and (with_towers or library == "peft")
    loader = (_LOADERS | _WHOLE_LOADERS if is_whole else _LOADERS)[library]
    lines = [
        "---",
        *([f"base_model: {hub_id}"] if hub_id else []),
        f"library_name: {library}",
        f"pipeline_tag: {'image-text-to-text' if is_whole and vision else 'text-generation'}",
        "tags: [kithara-lite]",
        "---",
        f"# A fine-tune of {base}\n",
        f"Made with kithara-lite. {method} The base model's licence applies.\n",
        *([f"{remark}\n"] if remark else []),
        f"```python\n{loader}",
        *(['model.load_adapter("path/to/this/adapter")'] if adapter_apart else []),
        "```\n",
    ]
    if is_whole and source.processor and source.processor.arguments:
        lines += _processor_settings(
            source.processor.arguments, is_adapter=library == "peft" or adapter_apart
        )
    if prompt_format:  # indented, since a template could close a fence
        lines.append("Ask it as it was trained. Names in braces stand for a row's columns.\n")
        for key, value in prompt_format.items():
            lines.append(f"    {key}: {json.dumps(value, ensure_ascii=False)}")
        lines.append("")
    lines += _constraint_in_vllm(constraint) if constraint else []
    if scores:
        names = [name for name in scores if not name.endswith(STDERR)]
        spread = " A metric is of greedy answers, ± its standard error." * (len(names) < len(scores))
        lines.append(f"Measured on the held-out data, on the weights as they were trained.{spread}\n")
        lines += [f"    {' '.join(name.split())}: {format_score(scores, name)}" for name in names]
        lines.append("")
    return "\n".join(lines)


def _processor_settings(arguments: Mapping[str, Any], is_adapter: bool) -> list[str]:
    """Lines for the model card. vLLM doesn't read an adapter's processor."""
    served = " Beside the base model in vLLM, give these as `--mm-processor-kwargs`." * is_adapter
    return [
        f"Its images had these settings, which `AutoProcessor` reads from this folder.{served}\n",
        f"    {json.dumps(arguments, ensure_ascii=False)}\n",
    ]


def _constraint_in_vllm(constraint: Mapping[str, Any]) -> list[str]:
    """Lines for the model card. vLLM allows no white space before an answer, so the trained lead is added."""
    lead, asked = constraint.get("lead", ""), {"json": constraint.get("schema")}
    if "choices" in constraint:
        asked = {"choice": [one if one.startswith(lead) else lead + one for one in constraint["choices"]]}
    elif regex := constraint.get("regex"):
        asked = {"regex": f"(?:{lead})?(?:{regex.removeprefix('^')})" if lead else regex}
    return [
        f"Its answers are meant to be constrained, and kithara-lite does that from `{CONSTRAINT}`. A server "
        "doesn't, so expect any `_unconstrained` scores there. In vLLM, add this to each request (with "
        "OpenAI's client, as `extra_body`), and serve a thinking model with `--reasoning-parser`.\n",
        f"    {json.dumps({'structured_outputs': asked}, ensure_ascii=False)}\n",
    ]
