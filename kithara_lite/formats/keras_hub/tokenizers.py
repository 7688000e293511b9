"""A preset's SentencePiece or byte-pair tokenizer as a Hugging Face one, and back."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kithara_lite.errors import UserError

# Two tokenizers count as the same if they agree on these.
PROBES = (
    "The quick brown fox doesn't jump; it's 12345.67 m away!",
    "def f(x):\n    return  x**2\n\n\tdone ",
    " Grüße, naïve café, 東京 😀",
)
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)  # Llama 3's, which KerasHub uses for every byte-pair vocabulary
_TURN_ENDS = ("<end_of_turn>", "<|eot_id|>", "<|im_end|>")
_SPECIAL = re.compile(r"<\|\w+\|>|<(start|end)_of_\w+>")
_SPACE = "▁"

# The beginning, end and padding tokens that KerasHub's tokenizer classes have built in.
_ROLES: dict[str, tuple[str | None, str, str | None]] = {
    "LlamaTokenizer": ("<s>", "</s>", None),
    "Llama3Tokenizer": ("<|begin_of_text|>", "<|end_of_text|>", None),
    "MistralTokenizer": ("<s>", "</s>", None),
    "QwenTokenizer": (None, "<|endoftext|>", None),
    "Qwen3Tokenizer": (None, "<|im_end|>", "<|endoftext|>"),
    "GemmaTokenizer": ("<bos>", "<eos>", "<pad>"),
    "Gemma3Tokenizer": ("<bos>", "<eos>", "<pad>"),
}
# For each family, KerasHub's classes for a SentencePiece model and for a byte-pair vocabulary.
_CLASSES = {
    "llama": ("LlamaTokenizer", "Llama3Tokenizer"),
    "mistral": ("MistralTokenizer", None),
    "qwen2": (None, "QwenTokenizer"),
    "qwen3": (None, "Qwen3Tokenizer"),
    "gemma": ("GemmaTokenizer", None),
    "gemma2": ("GemmaTokenizer", None),
    "gemma3_text": ("Gemma3Tokenizer", None),
}


def write_hugging_face_tokenizer(folder: Path, saved: dict[str, Any], assets: dict[str, Path]) -> None:
    """From a preset's tokenizer.json (`saved`) and its asset files, with a generation config."""
    if (kind := saved.get("class_name")) not in _ROLES:
        raise UserError(f"its {kind} can't be converted. These can: {', '.join(_ROLES)}.")
    bos, eos, pad = _ROLES[kind]
    if "vocabulary.spm" in assets:
        tokenizer = _from_sentencepiece(assets["vocabulary.spm"].read_bytes())
        (folder / "tokenizer.model").write_bytes(assets["vocabulary.spm"].read_bytes())
    else:
        tokenizer = _from_byte_pairs(assets["vocabulary.json"], assets["merges.txt"], saved["config"])
    roles = {
        role: token for role, token in {"bos_token": bos, "eos_token": eos, "pad_token": pad}.items() if token
    }
    vocabulary = tokenizer.get_vocab()
    ids = {f"{role}_id": vocabulary[token] for role, token in roles.items()}
    tokenizer.add_special_tokens([*roles.values(), *sorted(filter(_SPECIAL.fullmatch, vocabulary))])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, vocabulary[bos])]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": None} | roles
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    stops = [vocabulary[token] for token in dict.fromkeys((eos, *_TURN_ENDS)) if token in vocabulary]
    (folder / "generation_config.json").write_text(json.dumps(ids | {"eos_token_id": stops}))


def keras_hub_tokenizer(keras_hub: Any, family: str, files: Path) -> Any:
    """KerasHub's tokenizer for a folder of Hugging Face tokenizer files. The error says why there is none."""
    ours = json.loads((files / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in ours["added_tokens"]}
    for_sentencepiece, for_byte_pairs = _CLASSES[family]
    arguments: dict[str, Any]
    if for_sentencepiece and (files / "tokenizer.model").exists():
        kind, arguments = for_sentencepiece, {"proto": (files / "tokenizer.model").read_bytes()}
    elif for_byte_pairs and ours["model"].get("merges") and "ByteLevel" in str(ours["pre_tokenizer"]):
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in ours["model"]["merges"]]
        kind, arguments = for_byte_pairs, {"vocabulary": ours["model"]["vocab"] | added, "merges": merges}
        arguments["unsplittable_tokens"] = list(added)
    else:
        needs = ["tokenizer.model"] * bool(for_sentencepiece) + ["byte-level merges"] * bool(for_byte_pairs)
        raise UserError(f"its {family} tokenizer needs {' or '.join(needs)}")
    if kind == "Gemma3Tokenizer":
        arguments["has_vision_tokens"] = False
    try:
        theirs = getattr(keras_hub.tokenizers, kind)(**arguments)
    except ValueError as error:  # each class insists on its own special tokens
        raise UserError(f"its {kind} refuses this vocabulary ({str(error).partition('. ')[0]})") from error
    if beyond := [token for token, index in added.items() if index >= theirs.vocabulary_size()]:
        raise UserError(f"tokenizer.model lacks the added token {beyond[0]}")
    return theirs


def _from_byte_pairs(vocabulary: Path, merges: Path, settings: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    as_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated"), as_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(settings.get("unsplittable_tokens") or []))
    return tokenizer


def _from_sentencepiece(serialized: bytes) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    tokenizer, rules = Tokenizer(_sentencepiece_model(proto)), proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    restore = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*restore, decoders.Strip(" ", left=int(rules.add_dummy_prefix))])
    tokenizer.add_special_tokens(
        [one.piece for one in proto.pieces if one.type in (one.CONTROL, one.UNKNOWN)]
    )
    whole = [one.piece for one in proto.pieces if one.type == one.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(piece, normalized=_SPACE in piece) for piece in whole])
    reference = SentencePieceProcessor(model_proto=serialized)
    for text in PROBES:
        if tokenizer.encode(text).ids != reference.encode(text):
            raise UserError(f"its SentencePiece model, once converted, would split {text!r} differently.")
    return tokenizer


def _sentencepiece_model(proto: Any) -> Any:
    trainer, pieces = proto.trainer_spec, proto.pieces
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(
            [(one.piece, one.score) for one in pieces], trainer.unk_id, trainer.byte_fallback
        )
    if trainer.model_type != trainer.BPE:
        raise UserError("its SentencePiece model is neither BPE nor unigram, so it can't be converted.")
    vocabulary = {one.piece: index for index, one in enumerate(pieces)}
    # SentencePiece joins whichever neighbours make the best-scored piece, so every split of one is a merge.
    merges = [
        (one.piece[:cut], one.piece[cut:])
        for one in sorted(pieces, key=lambda one: -one.score)
        for cut in range(1, len(one.piece))
        if one.type == one.NORMAL and one.piece[:cut] in vocabulary and one.piece[cut:] in vocabulary
    ]
    unknown = pieces[trainer.unk_id].piece
    return models.BPE(
        vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )
