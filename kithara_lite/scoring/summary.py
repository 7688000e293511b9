"""From each answer's score to one figure with its standard error."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kithara_lite.scoring.answer import Answer
from kithara_lite.scoring.built_in import labels
from kithara_lite.scoring.scorers import Scorer, compared_texts

_RESAMPLES = 1000


def summarise(
    scorer: Scorer, answers: Sequence[Answer], values: Sequence[float | None]
) -> tuple[float | None, float | None]:
    """The figure, over the answers that it applies to, and its standard error, which needs two of them."""
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return None, None
    if scorer.is_built_in and scorer.name == "macro_f1":
        scored = (one for one, value in zip(answers, values, strict=True) if value is not None)
        figure, error = _macro_f1([labels(*compared_texts(one)) for one in scored])
    else:
        figure, error = float(known.mean()), float(known.std() / np.sqrt(max(1, len(known) - 1)))
    return figure, error if len(known) > 1 else None


def _macro_f1(pairs: Sequence[tuple[str, str]]) -> tuple[float, float]:
    """Over the expected labels, so that each made-up one isn't a class. The error is the bootstrap's."""
    numbers = {label: number for number, label in enumerate(sorted({wanted for _, wanted in pairs}))}
    cells = sorted(
        Counter((numbers.get(given, len(numbers)), numbers[wanted]) for given, wanted in pairs).items()
    )
    (given, wanted), counts = np.array([cell for cell, _ in cells]).T, np.array([count for _, count in cells])

    def figure(counts: np.ndarray) -> float:
        said, due, right = (
            np.bincount(label, weights, len(numbers) + 1)
            for label, weights in ((given, counts), (wanted, counts), (wanted, counts * (given == wanted)))
        )
        return float(np.mean(2 * right[due > 0] / (said + due)[due > 0]))

    random = np.random.default_rng(0)
    again = [figure(random.multinomial(len(pairs), counts / len(pairs))) for _ in range(_RESAMPLES)]
    return figure(counts), float(np.std(again, ddof=1))
