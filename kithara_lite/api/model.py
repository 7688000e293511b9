"""A pretrained model on the mesh: a network, its weights and its text format."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh

from kithara_lite.config.decoding_schema import DecodingConfig
from kithara_lite.config.loading import load_config, load_section, mesh_config
from kithara_lite.config.schema import Config, ModelConfig
from kithara_lite.console import say, warn
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.example import Example, Image, images_of, lacks_images
from kithara_lite.data.prompt_dataset import PromptDataset
from kithara_lite.data.readers.image_files import listed_images
from kithara_lite.data.tokenizer import load_tokenizer
from kithara_lite.errors import UserError
from kithara_lite.formats.export import Export
from kithara_lite.formats.loading import DecoderWeights
from kithara_lite.formats.peft import lora_from_config, mention_frozen_experts, open_model
from kithara_lite.inference.constraint import Constraint
from kithara_lite.inference.engine import Engine
from kithara_lite.inference.feature_cache import FeatureCache
from kithara_lite.inference.features import ImageFeatures
from kithara_lite.inference.prompts import DEFAULT_NEW_TOKENS, TextFormat, answer_limits
from kithara_lite.inference.requests import Decoding, Request
from kithara_lite.inference.sampling import Processors, choose_sampling, choose_seed, read_processors
from kithara_lite.locations import cache_folder
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.families import UnknownFamily
from kithara_lite.models.network import Weights
from kithara_lite.models.stored import lora_identity
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.training.compilation import keep_compiled_programs
from kithara_lite.training.model import NO_ADAPTER, ModelFacts, Trainable, frozen_config


class Model(Trainable):
    """Made with `from_preset`. `trained` and `frozen` are its weights, by name.

    model = Model.from_preset("hf://google/gemma-2-2b", lora_rank=16)
    model.generate("Hello", max_length=50)
    model.save_in_hf_format("out", only_save_adapters=True)
    """

    def __init__(self, config: Config, notes: Mapping[str, Any] | None = None) -> None:
        """Reads `config.json` alone. The weights are fetched when they are first needed.

        `notes` are the model's `notes()` in a checkpoint that it will take up.
        """
        start_runtime(config.distributed)
        keep_compiled_programs(cache_folder(config.cache_dir))
        # A checkpoint without this note was trained with only the weights of its adapter, not its templates.
        self._takes_whole_adapter = not notes or notes.get("takes_whole_adapter", False)
        if processor := (notes or {}).get("processor"):  # `identity` refuses a key that has another value
            config = load_config(config, {"model.processor": processor | config.model.processor})
        self.config, self.source = config, source = open_model(config, self._takes_whole_adapter)
        lora, mesh = lora_from_config(config, source.spec), build_mesh(config.first_mesh)
        network = Decoder.from_config(config.model, source.spec, lora, mesh).checked()
        self.weights = DecoderWeights(source, network, config.model.adapter, config.train.seed)
        text = TextFormat(source, config.data, source.prompt_format).with_stored_constraint(source.constraint)
        self.text = text.held_to(config.decoding)
        self.chooses_mesh = config.mesh == "auto"
        folder = cache_folder(config.cache_dir) / "features"
        self.feature_cache = FeatureCache(folder, config.model.image_cache_gb * 1e9)

    @classmethod
    def from_preset(
        cls,
        handle: str | os.PathLike[str] | None = None,
        lora_rank: int | None = None,
        precision: str = "auto",
        sharding_strategy: str | Mapping[str, int] | None = None,
        *,
        lora: Mapping[str, Any] | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> Self:
        """Load a model from the hub, a folder or a KerasHub preset.

        `lora_rank` gives Kithara's LoRA: on q and v, with alpha equal to the rank. `lora` takes any keys of
        the config's `lora` section, and `settings` any of its `model` section, such as `quantize="int8"`.
        `seed` draws a new adapter's first values.
        """
        handle = handle or settings.pop("model_handle", None) or settings.pop("preset_handle", None)
        if not handle:
            raise UserError("from_preset needs a handle, such as hf://google/gemma-2-2b or a folder.")
        kithara_lora = {"rank": lora_rank, "alpha": lora_rank, "targets": "query-value"}
        is_given = sharding_strategy not in (None, "auto")
        config = {
            "model": {"name": os.fspath(handle), "precision": precision, **settings},
            "lora": lora if lora_rank is None else kithara_lora | dict(lora or {}),
            "train": {"seed": seed},
            "mesh": mesh_config(sharding_strategy).model_dump() if is_given else "auto",
        }
        try:
            model = cls(load_config(config))
        except UnknownFamily as error:
            raise UnknownFamily(
                f"{error}\nKerasHub's other causal models train as a CustomModel, without the fast paths: "
                f"Trainer(keras_hub.models.CausalLM.from_preset({os.fspath(handle)!r}), ...)."
            ) from None
        jax.block_until_ready((model.frozen, model.trained))
        return model

    @property
    def network(self) -> Decoder:  # type: ignore[override]
        return self.weights.network

    @property
    def trained(self) -> Weights:
        return self.weights.trained

    @trained.setter
    def trained(self, weights: Weights) -> None:
        self.weights.trained = weights

    @property
    def frozen(self) -> Weights:  # type: ignore[override]
        return self.weights.frozen

    @property
    def tokenizer(self) -> Any:
        return self.text.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.text = replace(self.text, trained_tokenizer=tokenizer)

    @cached_property
    def features(self) -> ImageFeatures:  # type: ignore[override]
        return ImageFeatures(self.source, self.network, self.feature_cache)

    @cached_property
    def logits_processors(self) -> Processors:
        """What `generate` takes from the model's generation_config.json, beside its stop tokens."""
        return read_processors(self.source.generation_settings())

    def logits(self, token_ids: Any) -> np.ndarray:
        """[rows, seq] -> [rows, seq, vocab], in float32. Ids from `generate` bring their images."""
        tokens = np.asarray(token_ids)
        if tokens.ndim != 2:
            raise UserError(f"logits takes token ids of shape [rows, seq], not {tokens.shape}.")
        self.check_ids(tokens.min(), tokens.max())
        for row in token_ids:
            self.check_images(row, images_of(row))
        return self.engine().logits(tokens, [images_of(row) for row in token_ids])

    def generate(
        self,
        inputs: Any,
        max_length: int | None = None,
        stop_token_ids: Sequence[int] | Literal["auto"] | None = "auto",
        strip_prompt: bool = False,
        tokenizer: Any = None,
        tokenizer_handle: str | None = None,
        return_decoded: bool = True,
        skip_special_tokens: bool = True,
        *,
        max_new_tokens: int | None = None,
        chat: bool = False,
        images: Any = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        system: str | None = None,
        tools: Sequence[Any] | None = None,
        return_log_probs: bool = False,
        use_generation_config: bool = True,
        choices: Sequence[str] | None = None,
        schema: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        regex: str | None = None,
        use_constraint: bool = True,
    ) -> list[Any]:
        """Continue a string, a list of messages or a list of ids, or each of a list of them. A dict of
        columns is a prompt too: it fills the prompt template that the model was trained with. `images`
        are those of a single prompt: paths, bytes or PIL images. Messages and columns may have their own.

        `max_length` counts the prompt and `max_new_tokens` doesn't. Decoding is greedy unless `temperature`,
        `top_k` or `top_p` is given, and then each call samples anew unless it has a `seed`.
        `use_generation_config` applies the penalty and the suppressed tokens of generation_config.json.

        Every answer is one of the `choices`, fits the JSON `schema`, or matches the `regex`. With none of
        them, `use_constraint` applies the constraint that the model was trained with, if it has one.

        Returns strings, or without `return_decoded` lists of ids; with `return_log_probs`, each in a pair
        with its new tokens' log-probabilities.
        """
        if tokenizer is not None and tokenizer_handle:
            raise UserError("Pass tokenizer or tokenizer_handle, not both.")
        if isinstance(stop_token_ids, int | str) and stop_token_ids != "auto":
            raise UserError(f'stop_token_ids is {stop_token_ids!r}. Give a list of token ids, or "auto".')
        text = self.text.codec(load_tokenizer(tokenizer_handle) if tokenizer_handle else tokenizer)
        text = text.asking(chat, system, tools, stop)
        prompts, context = text.encode(inputs, chat, listed_images(images)), self.network.spec.max_positions
        if images is not None and len(prompts) > 1:
            raise UserError("images go with a single prompt. For several, put image parts in their messages.")
        self.check_ids(min(map(min, prompts)), max(map(max, prompts)))
        for prompt in prompts:
            self.check_images(prompt, images_of(prompt))
        asked = load_section(
            DecodingConfig, {"choices": choices, "schema": schema, "regex": regex}, "generate"
        )
        held = (self.text if use_constraint else replace(self.text, constraint=None)).held_to(asked)
        if max_length is None and max_new_tokens is None:
            max_new_tokens = held.token_limit(DEFAULT_NEW_TOKENS)
        limits = answer_limits(prompts, max_length, max_new_tokens, context)
        stops = (
            self.text.stop_ids
            if stop_token_ids is None or isinstance(stop_token_ids, str)
            else stop_token_ids
        )
        sampling = choose_sampling(temperature, top_k, top_p)
        processors = self.logits_processors if use_generation_config else Processors()
        decoding = Decoding(stops, sampling, choose_seed(seed, sampling), 0, text.stops_after(), processors)
        decoding = replace(decoding, guide=held.guide(text, stops))
        results, cut = [], 0
        for answer in self.engine().stream(map(Request, range(len(prompts)), prompts, limits), decoding):
            prompt, new = prompts[answer.index], answer.token_ids
            if answer.finish_reason == "length" and len(prompt + new) == context:
                warn(f"Answer {answer.index + 1} ends at the model's context of {context:,} tokens.")
            result: Any = new if strip_prompt else prompt + new
            result = text.decode(prompt, new, strip_prompt, skip_special_tokens) if return_decoded else result
            if decoding.guide:
                result = decoding.guide.without_lead(result) if strip_prompt and return_decoded else result
                cut += answer.finish_reason == "length"
            results.append((result, answer.log_probs) if return_log_probs else result)
        if cut:
            warn(f"Answers cut off before they met the constraint: {cut:,}. Raise max_new_tokens.")
        return results

    def save_in_hf_format(
        self,
        output_dir: str | os.PathLike[str],
        dtype: str = "auto",
        only_save_adapters: bool = False,
        save_adapters_separately: bool = False,
        *,
        scores: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model, with any adapter merged in. `auto` is the type that the model computes in, or
        float32 if rounding to that would lose more than 5% of what training changed.

        `only_save_adapters` writes a PEFT adapter instead. `save_adapters_separately` writes the base model,
        and the adapter in `adapter/` inside it. `scores` are held-out figures for the model card.
        """
        folder, export = os.fspath(output_dir), self.export(scores)
        if folder.startswith("hf://"):
            raise UserError(
                f"Saving never uploads. Save to a folder, then run: hf upload {folder[5:]} FOLDER"
            )
        if (only_save_adapters or save_adapters_separately) and not self.network.lora:
            raise UserError("This model has no adapter to save. Give lora_rank, or save the whole model.")
        if only_save_adapters:
            if dtype not in ("auto", "float32"):
                raise UserError(f"An adapter is saved in float32, not {dtype}. Leave dtype out.")
            export.write_adapter(folder)
        elif save_adapters_separately:
            replace(export, adapter_apart=True).write_model(folder, dtype)
            export.write_adapter(f"{folder}/adapter")
        else:
            export.write_model(folder, dtype)

    def engine(self) -> Engine:
        return Engine(self.network, self.frozen | self.trained, self.features)

    def export(self, scores: Mapping[str, Any] | None = None) -> Export:
        text = (self.tokenizer, self.text.chat_template, self.text.stop_ids, self.text.prompt_format)
        export = Export(self.source, self.trained, self.network.lora, *text)
        towers, dtype = self.config.model.export_towers, self.network.dtype.name
        held = self.text.constraint.stored() if self.text.constraint else {}
        return replace(export, export_towers=towers, scores=scores or {}, computed_in=dtype, constraint=held)

    def facts(self) -> ModelFacts:
        network = self.network
        # A mesh that is still to be chosen must not move the batch, so every device counts.
        shards = network.mesh.size if self.chooses_mesh else row_shards(network.mesh)
        return ModelFacts(
            network.spec, network.lora, self.weights.is_as_pretrained(), shards, network.precision
        )

    def as_decoder(self, purpose: str) -> Self:
        return self

    def open_beside(self, named: ModelConfig, sees: bool = True) -> "Model":
        """A frozen model on this one's mesh, and in its precision. No weight is read yet."""
        other = Model(frozen_config(self.config, named, self.network.precision, sees))
        other.feature_cache = self.feature_cache  # its limit is for all models together
        other.network.spec.check_split({**self.network.mesh.shape, "expert": 1})  # it may have no experts
        network = replace(other.network, lora=other.network.lora or NO_ADAPTER).on(self.network.mesh)
        other.weights = DecoderWeights(other.source, network, other.config.model.adapter, seed=0)
        return other

    def move_to(self, mesh: Mesh) -> None:
        if self.chooses_mesh:
            self.weights.move_to(mesh)

    def identity(self) -> dict[str, Any]:
        settings = self.config.model
        identity: dict[str, Any] = {
            "model": self.source.fingerprint(),
            "model.quantize": self.network.quantize,
            "model.new_tokens": settings.new_tokens,
        }
        identity |= {"model.train_vision": settings.train_vision} if settings.train_vision != "none" else {}
        identity |= {"model.processor": settings.processor} if settings.processor else {}
        return identity | lora_identity(self.network.lora)

    def notes(self) -> dict[str, Any]:
        token_ids = self.network.lora.token_ids if self.network.lora else ()
        notes = {
            "token_ids": token_ids,
            **self.text.notes(),
            "takes_whole_adapter": self._takes_whole_adapter,
        }
        return notes | ({"processor": processor} if (processor := self.config.model.processor) else {})

    def adopt(self, notes: Mapping[str, Any]) -> Weights:
        if (processor := notes.get("processor")) and processor != self.config.model.processor:
            raise UserError(
                f"The checkpoint was trained with processor={processor}. Load the model with that."
            )
        if notes:
            self.text = self.text.as_noted(notes).held_to(self.config.decoding)
            self.weights.expect_rows(notes["token_ids"])
        return super().adopt(notes)

    def accept(self, dataset: Dataset, for_training: bool) -> None:
        self.check_ids(0, dataset.largest_token_id)
        self.source.refuse_media(dataset.store.notes)
        if dataset.processor and dataset.image_tokens().any():
            dataset.processor.check_is(self.source.processor)
        longest, limit = int(dataset.column("length").max()), self.network.spec.max_positions
        if longest > limit:
            warn(f"An example has {longest:,} tokens, and the model was made for {limit:,} at most.")
        placeholder = {self.source.vision.token_id} if dataset.image_tokens().any() else set()
        if for_training and not placeholder and self.config.model.train_vision != "none":
            warn("The training data has no image, so model.train_vision has nothing to learn from.")
        if for_training:
            self.text = self.text.trained_on(dataset)
            self.learn_constraint(dataset)
            if self.text.constraint and isinstance(dataset, PromptDataset):
                warn("decoding holds for metrics and generation. Rollouts aren't constrained.")
            self._learn_tokens({*dataset.special_token_ids} - placeholder)  # its embedding is never read

    def learn_constraint(self, dataset: Dataset) -> None:
        """Take the config's constraint, with what it needs to know of the training data. A constraint from
        earlier training was for other answers, and is dropped."""
        decoding = self.config.decoding
        constraint = Constraint.given(decoding).trained_on(dataset) if decoding.is_set else None
        if self.text.constraint and not constraint:
            say(f"This run has no decoding, so the model's {self.text.constraint.key} is dropped.")
        self.text = replace(self.text, constraint=constraint)
        if constraint:  # refuse now what the tokenizer can't do, and not at the first evaluation
            self.text.guide(self.text.codec(dataset.tokenizer), self.text.stop_ids + dataset.stop_token_ids)

    def accept_examples(self, examples: Sequence[Example]) -> None:
        """As `accept`, for the first examples of a loop, which are tokens alone."""
        self.text = replace(self.text, constraint=None)
        special = self.tokenizer.added_tokens_decoder if self.source.has_tokenizer else ()
        placeholder = {image.token_id for one in examples for image in one.images}
        used = {token for one in examples for token in one.tokens.tolist()} - placeholder
        self._learn_tokens(used.intersection(special))

    def check_images(self, ids: Any, images: Sequence[Image]) -> None:
        if (vision := self.network.spec.vision) and lacks_images(ids, images, vision.token_id):
            raise UserError(
                "These token ids have an image's placeholders, and not the image. A prompt's ids carry their "
                "images through +, and lose them in a slice, a copy or an array. Use them as they came."
            )

    def check_ids(self, smallest: int, largest: int) -> None:
        size = self.network.spec.vocab_size
        if smallest < 0 or largest >= size:
            raise UserError(
                f"Token id {smallest if smallest < 0 else largest} is outside the model's embedding of "
                f"{size} rows. Use the model's own tokenizer, and a chat template made of its tokens."
            )

    def _learn_tokens(self, special_ids: Collection[int]) -> None:
        """Ready an adapter for training on data with these special tokens. It can neither read nor write one
        that the base model never learned, so it takes those tokens' rows, and any that the config names."""
        if not (lora := self.network.lora):
            return
        mention_frozen_experts(self.network.spec, lora)
        asked = self.config.lora.train_tokens if self.config.lora else "auto"
        named = self.config.model.new_tokens + (asked if isinstance(asked, list) else [])
        vocabulary = self.tokenizer.get_vocab() if named else {}
        if unknown := [token for token in named if token not in vocabulary]:
            raise UserError(
                f"lora.train_tokens: {unknown[0]!r} isn't one token of this tokenizer. Spell it as the "
                "vocabulary does, or add it with model.new_tokens."
            )
        if ids := {vocabulary[token] for token in named} | self._never_learned(special_ids):
            self.weights.train_rows(ids, self.tokenizer)

    def learn_stop_ids(self, ids: tuple[int, ...]) -> None:
        """End answers at a teacher's stop tokens too, whatever ends them in the data."""
        known = range(min(self.network.spec.vocab_size, len(self.tokenizer)))
        if new := [one for one in ids if one in known and one not in self.text.stop_ids]:
            say(f"Also stopping at the teacher's {', '.join(self.tokenizer.convert_ids_to_tokens(new))}.")
            self.text = replace(self.text, trained_stop_ids=(*self.text.trained_stop_ids, *new))
            self.weights.train_rows(self._never_learned(new), self.tokenizer)

    def _never_learned(self, ids: Collection[int]) -> set[int]:
        """Those of them that `lora.train_tokens: auto` takes."""
        is_auto = not self.config.lora or self.config.lora.train_tokens == "auto"
        return self.weights.never_learned(ids) if is_auto and self.network.lora else set()


KerasHubModel = Model
