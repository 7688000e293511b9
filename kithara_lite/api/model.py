"""A pretrained model on the mesh."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh

from kithara_lite.api.strategies import AUTO, mesh_config
from kithara_lite.config.loading import load_config
from kithara_lite.config.schema import Config
from kithara_lite.console import say, warn
from kithara_lite.data.batches.dataloader import BatchPlan
from kithara_lite.data.chat.template import Template
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import format_changes
from kithara_lite.data.tokenizer import load_tokenizer
from kithara_lite.errors import UserError
from kithara_lite.formats.adapter_choice import lora_from_config, mention_frozen_experts, open_model
from kithara_lite.formats.export import Export
from kithara_lite.formats.loading import load_adapter, load_weights
from kithara_lite.inference.engine import Engine
from kithara_lite.inference.generation_config import read_processors
from kithara_lite.inference.prompts import TextCodec, answer_limits
from kithara_lite.inference.requests import Decoding, Request
from kithara_lite.inference.sampling import Processors, choose_sampling, choose_seed
from kithara_lite.locations import cache_folder
from kithara_lite.models.blocks.adapter import changes_nothing, initial_factors
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.families import UnknownFamily
from kithara_lite.models.network import Weights
from kithara_lite.models.spec import token_rows, untrained_tokens
from kithara_lite.models.stored import lora_identity
from kithara_lite.ops.block_tables import LONG_EXAMPLE
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import shardings_of
from kithara_lite.training.compilation import keep_compiled_programs
from kithara_lite.training.frozen import NO_ADAPTER, frozen_config
from kithara_lite.training.trainable import Trainable

# Above this share of trained positions, sorting them to the front saves less than it costs.
FEW_TRAINED_POSITIONS = 0.85


class Model(Trainable):
    """Made with `from_preset`. `trained` and `frozen` are its weights, by name.

    model = Model.from_preset("hf://google/gemma-2-2b", lora_rank=16)
    model.generate("Hello", max_length=50)
    model.save_in_hf_format("out", only_save_adapters=True)
    """

    _network: Decoder

    def __init__(self, config: Config, notes: Mapping[str, Any] | None = None) -> None:
        """Reads `config.json` alone. The weights are fetched when they are first needed.

        `notes` are the `_notes` of a checkpoint that it will take up.
        """
        start_runtime(config.distributed)
        keep_compiled_programs(cache_folder(config.cache_dir))
        # A checkpoint without this note was trained with only the weights of its adapter, not its templates.
        self._takes_whole_adapter = not notes or notes.get("takes_whole_adapter", False)
        self._config, self._source = open_model(config, self._takes_whole_adapter)
        config, model = self._config, self._config.model
        spec = self._source.spec
        lora = lora_from_config(config, spec)
        self._network = Decoder.from_config(model, spec, lora, build_mesh(config.first_mesh)).checked()
        self._chooses_mesh = config.mesh == "auto"
        self._first_network = self._network  # before data or a checkpoint adds token rows
        self._chat_template: Template | None = None
        self._trained_stop_ids: tuple[int, ...] = ()
        self._prompt_format = self._source.prompt_format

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
        config = {
            "model": {"name": os.fspath(handle), "precision": precision, **settings},
            "lora": lora if lora_rank is None else kithara_lora | dict(lora or {}),
            "train": {"seed": seed},
            "mesh": "auto" if sharding_strategy in AUTO else mesh_config(sharding_strategy).model_dump(),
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

    @cached_property
    def tokenizer(self) -> Any:
        return self._source.tokenizer()

    @cached_property
    def logits_processors(self) -> Processors:
        """What `generate` takes from the model's generation_config.json, beside its stop tokens."""
        return read_processors(self._source.generation_settings())

    @cached_property
    def frozen(self) -> Weights:  # type: ignore[override]
        return load_weights(self._source, self._network.abstract_weights()[1]) if self._network.lora else {}

    @cached_property
    def trained(self) -> Weights:  # type: ignore[override]
        first, adapter = self._first_network, self._config.model.adapter
        abstract, _ = first.abstract_weights()
        if not first.lora:
            return load_weights(self._source, abstract)
        if adapter:
            return self._with_token_rows(first, load_adapter(adapter, abstract, self._source))
        return self._with_token_rows(first, initial_factors(abstract, self._config.train.seed))

    def logits(self, token_ids: Any) -> np.ndarray:
        """[rows, seq] -> [rows, seq, vocab], in float32."""
        tokens = np.asarray(token_ids)
        if tokens.ndim != 2:
            raise UserError(f"logits takes token ids of shape [rows, seq], not {tokens.shape}.")
        self._check_ids(tokens.min(), tokens.max())
        return self._engine().logits(tokens)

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
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        system: str | None = None,
        tools: Sequence[Any] | None = None,
        return_log_probs: bool = False,
        use_generation_config: bool = True,
    ) -> list[Any]:
        """Continue a string, a list of messages or a list of ids, or each of a list of them. A dict of
        columns is a prompt too: it fills the prompt template that the model was trained with.

        `max_length` counts the prompt and `max_new_tokens` doesn't. Decoding is greedy unless `temperature`,
        `top_k` or `top_p` is given, and then each call samples anew unless it has a `seed`.
        `use_generation_config` applies the penalty and the suppressed tokens of generation_config.json.

        Returns strings, or without `return_decoded` lists of ids; with `return_log_probs`, each in a pair
        with its new tokens' log-probabilities.
        """
        if tokenizer is not None and tokenizer_handle:
            raise UserError("Pass tokenizer or tokenizer_handle, not both.")
        if isinstance(stop_token_ids, int | str) and stop_token_ids != "auto":
            raise UserError(f'stop_token_ids is {stop_token_ids!r}. Give a list of token ids, or "auto".')
        text = self._codec(load_tokenizer(tokenizer_handle) if tokenizer_handle else tokenizer)
        text = text.asking(chat, system, tools, stop)
        prompts, context = text.encode(inputs, chat), self._network.spec.max_positions
        self._check_ids(min(map(min, prompts)), max(map(max, prompts)))
        limits = answer_limits(prompts, max_length, max_new_tokens, context)
        stops = (
            self._stop_ids() if stop_token_ids is None or isinstance(stop_token_ids, str) else stop_token_ids
        )
        sampling = choose_sampling(temperature, top_k, top_p)
        processors = self.logits_processors if use_generation_config else Processors()
        decoding = Decoding(stops, sampling, choose_seed(seed, sampling), 0, text.stops_after(), processors)
        results = []
        for answer in self._engine().stream(map(Request, range(len(prompts)), prompts, limits), decoding):
            prompt, new = prompts[answer.index], answer.token_ids
            if answer.finish_reason == "length" and len(prompt + new) == context:
                warn(f"Answer {answer.index + 1} ends at the model's context of {context:,} tokens.")
            result: Any = new if strip_prompt else prompt + new
            result = text.decode(prompt, new, strip_prompt, skip_special_tokens) if return_decoded else result
            results.append((result, answer.log_probs) if return_log_probs else result)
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
        folder, export = os.fspath(output_dir), self._export(scores)
        if folder.startswith("hf://"):
            raise UserError(
                f"Saving never uploads. Save to a folder, then run: hf upload {folder[5:]} FOLDER"
            )
        if (only_save_adapters or save_adapters_separately) and not self._network.lora:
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

    def _as_decoder(self, method: str) -> Self:
        return self

    def _another(self, **named: Any) -> "Model":
        """A frozen model beside this one, by `frozen_config`'s keys. No weight is read yet."""
        other = Model(frozen_config(self._config, **named, precision=self._network.precision))
        other._network = other._first_network = replace(
            other._network, lora=other._network.lora or NO_ADAPTER
        )
        other._network.spec.check_split({**self._network.mesh.shape, "expert": 1})  # it may have none
        other._chooses_mesh = True
        other._move_to(self._network.mesh)
        return other

    def _engine(self) -> Engine:
        return Engine(self._network, self.frozen | self.trained)

    def _export(self, scores: Mapping[str, Any] | None = None) -> Export:
        text = (self.tokenizer, self._chat_template, self._stop_ids())
        export = Export(self._source, self.trained, self._network.lora, *text, self._prompt_format)
        towers, dtype = self._config.model.export_towers, self._network.dtype.name
        return replace(export, export_towers=towers, scores=scores or {}, computed_in=dtype)

    def _stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._source.stop_token_ids() + self._trained_stop_ids))

    def _codec(self, tokenizer: Any = None, insisted: Collection[str] = ()) -> TextCodec:
        data = self._config.data.model_copy(update={"train": None, "eval": None})
        return TextCodec(
            lambda: self.tokenizer if tokenizer is None else tokenizer,
            data.model_copy(update=format_changes(data, self._trained_format(), insisted)),
            self._chat_template,
        )

    def _trained_format(self) -> dict[str, Any]:
        """As keys of `data`, where a null selects the trained chat template."""
        return self._prompt_format | ({"chat_template": None} if self._chat_template else {})

    def _identity(self) -> dict[str, Any]:
        return {
            "model": self._source.fingerprint(),
            "model.quantize": self._network.quantize,
            "model.new_tokens": self._config.model.new_tokens,
            **lora_identity(self._network.lora),
        }

    def _is_as_pretrained(self) -> bool:
        return not self._config.model.adapter and changes_nothing(self.trained)

    def _notes(self) -> dict[str, Any]:
        token_ids = self._network.lora.token_ids if self._network.lora else ()
        return {
            "token_ids": token_ids,
            "chat_template": self._chat_template,
            "stop_ids": self._trained_stop_ids,
            "prompt_format": self._prompt_format,
            "takes_whole_adapter": self._takes_whole_adapter,
        }

    def _adopt(self, notes: Mapping[str, Any]) -> Weights:
        if notes:
            self._chat_template, self._trained_stop_ids = notes["chat_template"], tuple(notes["stop_ids"])
            self._prompt_format = notes.get("prompt_format", {})
        if notes and (lora := self._network.lora):
            self._network = replace(self._network, lora=replace(lora, token_ids=tuple(notes["token_ids"])))
        return super()._adopt(notes)

    def _network_for(self, plan: BatchPlan) -> Decoder:
        rounded = math.ceil(plan.longest_example / 128) * 128  # so that similar data shares a program
        return replace(
            self._network,
            attention=replace(self._network.attention, long_examples=plan.typical_example >= LONG_EXAMPLE),
            longest_example=rounded,
            few_trained_positions=plan.trained_share < FEW_TRAINED_POSITIONS,
            distinct_positions=plan.distinct_positions,
        )

    def _move_to(self, mesh: Mesh) -> None:
        if not self._chooses_mesh or mesh == self._network.mesh:
            return
        self._network, self._first_network = (
            replace(network, mesh=mesh, attention=replace(network.attention, mesh=mesh))
            for network in (self._network, self._first_network)
        )
        for kind, like in zip(("trained", "frozen"), self._network.abstract_weights(), strict=True):
            loaded = vars(self).get(kind, {})
            for name in loaded:  # one at a time and in place, as both layouts may not fit at once
                loaded[name] = jax.block_until_ready(jax.device_put(loaded[name], shardings_of(like[name])))

    def _accept(self, dataset: Dataset, for_training: bool) -> None:
        self._check_ids(0, dataset.largest_token_id)
        self._source.refuse_media(dataset.store.notes)
        longest, limit = int(dataset.column("length").max()), self._network.spec.max_positions
        if longest > limit:
            warn(f"An example has {longest:,} tokens, and the model was made for {limit:,} at most.")
        if not for_training:
            return
        if self._network.lora:
            mention_frozen_experts(self._network.spec, self._network.lora)
            self._train_rows(self._tokens_to_learn(dataset), dataset.tokenizer)
        self.tokenizer = dataset.tokenizer
        # What earlier training taught still holds where this data has nothing to say.
        self._chat_template = dataset.chat_template or self._chat_template
        self._trained_stop_ids = tuple(dict.fromkeys((*dataset.stop_token_ids, *self._trained_stop_ids)))
        self._prompt_format = dataset.prompt_format

    def _learn_stops_of(self, teacher: "Model") -> None:
        """A student ends its answers as its teacher does, whatever ends them in the data."""
        known = range(min(self._network.spec.vocab_size, len(self.tokenizer)))
        if not (ids := [one for one in teacher._stop_ids() if one in known and one not in self._stop_ids()]):
            return
        say(f"Also stopping at the teacher's {', '.join(self.tokenizer.convert_ids_to_tokens(ids))}.")
        self._trained_stop_ids += tuple(ids)
        if self._network.lora:
            self._train_rows(self._never_learned(ids), self.tokenizer)

    def _check_ids(self, smallest: int, largest: int) -> None:
        size = self._network.spec.vocab_size
        if smallest < 0 or largest >= size:
            raise UserError(
                f"Token id {smallest if smallest < 0 else largest} is outside the model's embedding of "
                f"{size} rows. Use the model's own tokenizer, and a chat template made of its tokens."
            )

    def _tokens_to_learn(self, dataset: Dataset) -> set[int]:
        """Tokens that an adapter alone could neither read nor write."""
        asked = self._config.lora.train_tokens if self._config.lora else "auto"
        vocabulary = dataset.tokenizer.get_vocab()
        named = self._config.model.new_tokens + (asked if isinstance(asked, list) else [])
        if unknown := [token for token in named if token not in vocabulary]:
            raise UserError(
                f"lora.train_tokens: {unknown[0]!r} isn't one token of this tokenizer. Spell it as the "
                "vocabulary does, or add it with model.new_tokens."
            )
        return {vocabulary[token] for token in named} | self._never_learned(dataset.special_token_ids)

    def _never_learned(self, ids: Collection[int]) -> set[int]:
        """Those of them that `lora.train_tokens: auto` takes."""
        is_auto = not self._config.lora or self._config.lora.train_tokens == "auto"
        return untrained_tokens(self._network.spec, self.frozen, sorted(ids)) if is_auto and ids else set()

    def _train_rows(self, ids: set[int], tokenizer: Any) -> None:
        decoder, lora = self._network, self._network.lora
        if lora is None or ids <= set(lora.token_ids):
            return
        weights, chosen = self.trained, sorted(ids | set(lora.token_ids))
        say(f"Also training the embedding rows of {', '.join(tokenizer.convert_ids_to_tokens(chosen))}.")
        self._network = replace(decoder, lora=replace(lora, token_ids=tuple(chosen)))
        self.trained = self._with_token_rows(decoder, weights)

    def _with_token_rows(self, earlier: Decoder, trained: Weights) -> Weights:
        """`earlier`'s trained weights, with the rows that are trained now, as it has them."""
        if (lora := self._network.lora) is None or lora == earlier.lora:
            return trained
        places = shardings_of(self._network.abstract_weights()[0])
        rows = token_rows(earlier.spec, earlier.lora, self.frozen | trained, lora.token_ids)
        return trained | {name: jax.device_put(rows[name], places[name]) for name in rows}


KerasHubModel = Model
