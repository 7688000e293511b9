"""Any number of prompts, all checked before the first is answered, and kept on the disk meanwhile."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from kithara_lite import storage
from kithara_lite.data.prompts import Prompt
from kithara_lite.inference.engine import Engine
from kithara_lite.inference.prompts import TextCodec, within_context
from kithara_lite.inference.requests import Decoding, Load, Request
from kithara_lite.locations import CACHE_ADVICE

Line = dict[str, Any]


class Questions:
    """Reading again would tokenise again, and the input may be a pipe or change meanwhile."""

    def __init__(
        self, prompts: Iterable[Prompt], samples: int, limit: int, context: int, cache: Path
    ) -> None:
        self.samples, self.largest_id = samples, 0
        with storage.explained(cache, CACHE_ADVICE):
            cache.mkdir(parents=True, exist_ok=True)
            self._kept: IO[str] = tempfile.TemporaryFile("w+", dir=cache)  # noqa: SIM115 - see `close`
        for prompt in prompts:
            own_limit = within_context(prompt.ids, limit, context, f"The prompt ({prompt.place})")
            self.largest_id = max(self.largest_id, *prompt.ids)
            with storage.explained(cache, CACHE_ADVICE):
                self._kept.write(json.dumps([prompt.ids, own_limit, prompt.row]) + "\n")
        with storage.explained(cache, CACHE_ADVICE):
            self._kept.flush()
        self.load = Load.of(request for request, _ in self._requests(0))

    def asked(self) -> Iterator[Line]:
        """The part of each line that is known beforehand."""
        for request, row in self._requests(0):
            for sample in request.samples:
                yield {"index": request.index, "sample": sample, "prompt_ids": request.prompt, "row": row}

    def answered(
        self, engine: Engine, codec: TextCodec, decoding: Decoding, skip_special_tokens: bool, done: int = 0
    ) -> Iterator[Line]:
        """A line a sample, after the first `done`."""
        ahead, behind = itertools.tee(self._requests(done))
        answers = engine.stream((request for request, _ in ahead), decoding, engine.shape_for(self.load))
        for request, row in behind:
            for answer in itertools.islice(answers, len(request.samples)):
                yield {
                    "index": answer.index,
                    "sample": answer.sample,
                    "prompt_ids": request.prompt,
                    "token_ids": answer.token_ids,
                    "text": codec.decode(list(request.prompt), answer.token_ids, True, skip_special_tokens),
                    "log_probs": answer.log_probs,
                    "finish_reason": answer.finish_reason,
                    "row": row,
                }

    def close(self) -> None:
        self._kept.close()

    def _requests(self, done: int) -> Iterator[tuple[Request, dict[str, Any]]]:
        self._kept.seek(0)
        for index, text in enumerate(self._kept):
            if samples := range(max(0, done - index * self.samples), self.samples):
                ids, limit, row = json.loads(text)
                yield Request(index, ids, limit, samples), row
