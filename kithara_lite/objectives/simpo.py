"""Simple preference optimisation (Meng et al., 2024): an answer's reward is its mean log-probability."""

from dataclasses import dataclass

import jax

from kithara_lite.models.network import Batch
from kithara_lite.objectives.pairs import PairObjective
from kithara_lite.training.objective import Forward, Sums


@dataclass(frozen=True)
class SimPO(PairObjective):
    beta: float
    margin: float

    def sums(self, model: Forward, batch: Batch) -> Sums:
        chosen, rejected = self.answer_means(model(batch).log_probs(), batch)
        margins = self.beta * (chosen - rejected)
        return self.pair_sums(batch, margins, loss=-jax.nn.log_sigmoid(margins - self.margin))


OBJECTIVE = SimPO
