"""What the model answers to held-out prompts."""

from collections.abc import Iterator, Sequence

from kithara_lite.config.schema import ReportConfig
from kithara_lite.data.datasets import Dataset
from kithara_lite.inference.requests import Decoding, Request, Response
from kithara_lite.reporting.events import Sample
from kithara_lite.training.model import Trainable
from kithara_lite.training.stopping import abandon_if_signalled


def greedy_answers(
    model: Trainable, dataset: Dataset, prompts: Sequence[list[int]], limits: Sequence[int]
) -> Iterator[tuple[str, Response]]:
    """Each with its text, which leaves out the stop token."""
    decoder = model.as_decoder("Answering")
    stops, codec = decoder.text.stop_ids + dataset.stop_token_ids, decoder.text.codec(dataset.tokenizer)
    requests = map(Request, range(len(prompts)), prompts, limits)
    answers = decoder.engine().stream(requests, Decoding(stops, between_calls=abandon_if_signalled))
    for prompt, answer in zip(prompts, answers, strict=True):
        yield codec.decode(prompt, [one for one in answer.token_ids if one not in stops], True, False), answer


class Samples:
    """A few held-out prompts, to answer before and after training."""

    def __init__(self, model: Trainable, dataset: Dataset, config: ReportConfig) -> None:
        self._model, self._dataset, self._most_tokens = model, dataset, config.sample_tokens
        self._pairs = dataset.prompts(config.samples) if config.samples else []

    def answers(self) -> list[str]:
        prompts = [prompt for prompt, _ in self._pairs]
        answers = greedy_answers(self._model, self._dataset, prompts, [self._most_tokens] * len(prompts))
        return [text for text, _ in answers]

    def compared_with(self, before: list[str]) -> list[Sample]:
        """`before` is dropped if a resumed run has another number of samples, and so other prompts."""
        earlier = before if len(before) == len(self._pairs) else [None] * len(self._pairs)
        return [
            Sample(self._dataset.tokenizer.decode(prompt), expected, first, last)
            for (prompt, expected), first, last in zip(self._pairs, earlier, self.answers(), strict=True)
        ]
