"""What can be asked of the decoder's predictions beside their own loss, without forming their logits."""

from dataclasses import replace

from jax import Array

from kithara_lite.models.decoder import DecoderPredictions
from kithara_lite.models.network import Predictions
from kithara_lite.ops.divergence import DivergenceHead


def at_temperature(predictions: Predictions, temperature: float) -> DecoderPredictions:
    """Logits are linear in the hidden states, but for a soft cap, which scales along with them."""
    assert isinstance(predictions, DecoderPredictions)
    if temperature == 1:
        return predictions
    head = predictions.head
    head = replace(head, cap=head.cap and head.cap / temperature)
    return replace(predictions, head=head, hidden=predictions.hidden / temperature)


def divergence(
    student: DecoderPredictions,
    teacher: DecoderPredictions,
    kind: str,
    student_stops: tuple[int, ...],
    teacher_stops: tuple[int, ...],
) -> Array:
    """Summed over the trained positions. Only the student gets a gradient.

    The teacher's probability of stopping, by any of its stop tokens, is the target for the student's own.
    """
    shared = range(min(len(student.table), len(teacher.table)))
    own = tuple(one for one in student_stops if one in shared)
    foreign = tuple(one for one in teacher_stops if own and one in shared and one not in own)
    head = DivergenceHead(
        **vars(student.head), teacher=teacher.head, kind=kind, student_stops=own, foreign_stops=foreign
    )
    weights = student.batch["weights"]
    return head.divergence(student.hidden, student.table, teacher.hidden, weights, teacher.table)
