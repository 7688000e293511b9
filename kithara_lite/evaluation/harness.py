"""The adapter to lm-eval. It reads and cuts text as lm-eval's own `hf` model does, so that scores compare."""

import itertools
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.errors import JaxRuntimeError

from kithara_lite.console import warn
from kithara_lite.errors import UserError, suggest
from kithara_lite.inference.engine import Engine, continuation_scores
from kithara_lite.inference.requests import Decoding, Request
from kithara_lite.inference.sampling import choose_sampling
from kithara_lite.reporting.progress import counted
from kithara_lite.reporting.records import STDERR, is_number

try:
    from lm_eval import simple_evaluate, utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
except ImportError:
    raise UserError("Tasks need the lm-eval extra: pip install 'kithara-lite[lm-eval]'") from None

_DEFAULT_NEW_TOKENS = 256
_NEUTRAL = {"repetition_penalty": 1, "num_beams": 1}


class HarnessModel(TemplateLM):
    """Every host runs the whole harness, so to lm-eval it is one process."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        stop_ids: Collection[int],
        context: int,
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._variables = template_variables or {}
        self._engine, self.tokenizer, self._stop_ids, self.max_length = engine, tokenizer, stop_ids, context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return "kithara_lite"

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt" if add_generation_prompt else "continue_final_message": True}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **self._variables, **ending)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        if max(len(ending) for _, _, ending in requests) > self.max_length:
            raise UserError(f"A task's answer is longer than the model's {self.max_length:,} tokens.")
        texts = self._cut([start + ending for _, start, ending in requests], self.max_length + 1)
        return continuation_scores(self._engine, texts, [len(ending) for _, _, ending in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals, owners, windows = [0.0] * len(requests), [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                windows.append((None, *utils.make_disjoint_window(window)))
        for number, (log_prob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += log_prob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        keys = [json.dumps(request.args[1], sort_keys=True) for request in requests]
        texts: dict[int, str] = {}
        for key, numbers in itertools.groupby(
            sorted(range(len(keys)), key=keys.__getitem__), keys.__getitem__
        ):
            texts |= self._generate({number: requests[number].args[0] for number in numbers}, json.loads(key))
        return [texts[number] for number in range(len(requests))]

    def _generate(self, prompts: dict[int, str], settings: dict[str, Any]) -> dict[int, str]:
        settings = dict(normalize_gen_kwargs(settings, _DEFAULT_NEW_TOKENS))
        stops, limit = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        how = [settings.pop(key, None) for key in ("temperature", "top_k", "top_p")]
        sampling = choose_sampling(*how) if settings.pop("do_sample") else None
        if unknown := [key for key, value in settings.items() if _NEUTRAL.get(key) != value]:
            raise UserError(
                f"A task generates with {unknown[0]}, which isn't supported. Use a copy without it."
            )
        if limit >= self.max_length:
            raise UserError(f"A task asks for {limit:,} new tokens, and the model holds {self.max_length:,}.")

        def has_ended(token_ids: list[int]) -> bool:
            tail = self.tokenizer.decode(token_ids[-longest_stop - 1 :])
            return any(stop in tail for stop in stops) and any(
                stop in self.tokenizer.decode(token_ids) for stop in stops
            )

        longest_stop = max((len(stop.encode()) for stop in stops), default=0)
        ids = self._cut(
            [self.tok_encode(text) or [self.prefix_token_id] for text in prompts.values()],
            self.max_length - limit,
        )
        requests = [Request(number, one, limit) for number, one in zip(prompts, ids, strict=True)]
        answers = self._engine.stream(requests, Decoding(self._stop_ids, sampling, stops_after=has_ended))
        answers = counted(answers, "Answering", len(requests))
        texts = (
            (one.index, self.tokenizer.decode(one.token_ids, skip_special_tokens=True)) for one in answers
        )
        return {number: postprocess_generated_text(text, stops, None) for number, text in texts}

    def _cut(self, texts: list[list[int]], longest: int) -> list[list[int]]:
        if count := sum(len(text) > longest for text in texts):
            warn(f"{count:,} of the tasks' texts don't fit the model's context, and lose their start.")
        return [text[-longest:] for text in texts]


@dataclass
class Tasks:
    """Names of lm-eval's tasks, groups and tags, or paths of YAML files. Finding them needs no model."""

    names: Sequence[str]
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        for what, count, least in (("limit", self.limit, 1), ("number of shots", self.num_fewshot, 0)):
            if count is not None and count < least:
                raise UserError(f"The tasks' {what} is {count}. Give {least} or more.")
        if self.include_path and not os.path.isdir(self.include_path):
            raise UserError(f"There is no folder of tasks {self.include_path}.")
        # Indexing lm-eval's own thousands of files takes seconds. A group of the user's may name them.
        self._manager = TaskManager(include_path=self.include_path, include_defaults=False)
        if not all(map(self._is_plain_task, self.names)):
            self._manager = TaskManager(include_path=self.include_path)
        if unknown := [
            one for one in self.names if one not in self._manager.all_tasks and not os.path.isfile(one)
        ]:
            hint = suggest(unknown[0], self._manager.all_tasks)
            hint = hint if hint.startswith("Did") else "`lm-eval ls tasks` lists them."
            raise UserError(f"There is no task, and no YAML file, named {unknown[0]}. {hint}")

    def _is_plain_task(self, name: str) -> bool:
        if os.path.isfile(name):
            return not re.search(rb"^group *:", Path(name).read_bytes(), re.MULTILINE)
        return name in self._manager.all_subtasks

    def scores(self, model: HarnessModel) -> dict[str, float | None]:
        """Under `task/metric`, or `task/metric/filter`, each with its standard error."""
        if self.chat and not model.tokenizer.chat_template:
            raise UserError("The model has no chat template to put the tasks in. Leave out --chat.")
        try:
            results = simple_evaluate(
                model,
                tasks=list(self.names),
                task_manager=self._manager,
                limit=self.limit,
                num_fewshot=self.num_fewshot,
                apply_chat_template=self.chat,
                log_samples=False,
                torch_random_seed=None,
            )["results"]
        except (UserError, JaxRuntimeError):
            raise
        except Exception as error:  # a task is data and code of its author's, and fails in any way
            raise UserError(
                f"lm-eval failed on {', '.join(self.names)}: {type(error).__name__}: {str(error)[:1000]}\n"
                "Check the task's file, and that its data can be reached."
            ) from error
        scores = {}
        for task, figures in results.items():
            for key, value in figures.items():
                metric, comma, way = key.partition(",")
                if comma and not metric.endswith(STDERR):
                    name = f"{task}/{metric}/{way}".removesuffix("/none")
                    spread = figures.get(f"{metric}{STDERR},{way}")
                    scores[name] = float(value) if is_number(value) else None
                    scores[name + STDERR] = float(spread) if is_number(spread) else None
        return scores
