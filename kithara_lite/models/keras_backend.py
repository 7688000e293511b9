"""Import Keras from here: it first checks that the backend is JAX, and says how to set that."""

import os
import sys

from kithara_lite.errors import UserError

_backend = sys.modules["keras"].config.backend() if "keras" in sys.modules else os.environ["KERAS_BACKEND"]
if _backend != "jax":
    raise UserError(
        f"Keras is set to its {_backend} backend, and kithara_lite needs JAX. Set KERAS_BACKEND=jax, or "
        "unset it and import kithara_lite before keras. In a notebook, restart the kernel first."
    )

import keras  # noqa: E402

__all__ = ["keras"]
