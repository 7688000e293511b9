"""The code that the tutorial and an export's card give for loading it, run as it stands."""

import re
from pathlib import Path

import pytest
import transformers

from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """A chat adapter on a model whose own stop token isn't the turn's end."""
    folder = tmp_path_factory.mktemp("loaders")
    overrides = {
        "lora": {"rank": 8, "train_tokens": ["<|im_end|>"]},
        "data.chat": True,
        "train.steps": 50,
        "optimizer.learning_rate": 0.01,
    }
    base = tiny_model(folder / "base", num_hidden_layers=1)
    return make_trainer(folder, base, [{"prompt": "cow", "completion": "moo"}], overrides).train().export_dir


@pytest.mark.parametrize("place", ["path/to/this", "runs/intents/adapter"])
def test_the_loaded_adapter_stops_at_the_end_of_its_turn(place, adapter):
    page = Path(adapter, "README.md") if place == "path/to/this" else TUTORIAL
    names = {}
    exec(re.search(r"```python\n(from peft.*?)```", page.read_text(), re.S)[1].replace(place, adapter), names)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    asked = [{"role": "user", "content": "cow"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    [answer] = names["model"].generate(**inputs, max_new_tokens=12, do_sample=False)
    assert tokenizer.decode(answer[inputs["input_ids"].shape[1] :]) == "moo<|im_end|>"
