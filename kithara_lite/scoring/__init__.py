"""Functions that score generated answers: an evaluation's metrics, and GRPO's rewards."""
