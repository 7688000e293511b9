"""Small tokenizers that merge across spaces as real ones do, and ways to look at a data set."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from kithara_lite.data.inspection import describe_examples

TURN_TOKENS = [
    "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>",
    "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>",
]  # fmt: skip
_CORPUS = ["Colour: red", "the red fox and the red hen", "user assistant system\n\n"] * 20


@cache
def make_tokenizer(kind="bytes", bos=True, template=None, pad="<pad>"):
    """`bytes` is like Llama 3's and Qwen's. `spaces` puts a space before each text, as Mistral's does."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    corpus = _CORPUS if kind == "bytes" else [text.strip() for text in _CORPUS]
    specials = ["<pad>", "<s>", "</s>", *TURN_TOKENS]
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token=pad, chat_template=template
    )


def examples(dataset):
    return list(describe_examples(dataset, None))


def texts(dataset):
    return [example["text"] for example in examples(dataset)]


def trained(dataset):
    return [example["trained"] for example in examples(dataset)]


def summary(dataset):
    return "\n".join(dataset.summary())


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chat(*contents, system=None):
    """A row whose turns alternate between the user and the assistant."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}
