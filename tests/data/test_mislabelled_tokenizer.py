"""Some hub models label a byte-level tokenizer as Llama's. Before 5.22, transformers believed the label."""

import json

from kithara_lite import SFTDataset
from kithara_lite.data.tokenizer import decode, load_tokenizer
from tests.support.tiny_models import tiny_model


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    settings = tiny_model(tmp_path / "model") / "tokenizer_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    tokenizer = load_tokenizer(settings.parent)
    row = {"prompt": "Where is the ferry?", "completion": " at the north pier"}
    [(prompt, answer)] = SFTDataset([row], tokenizer).prompts()
    assert (decode(tokenizer, prompt), answer) == ("<bos>" + row["prompt"], row["completion"])
