"""An XProf trace of a window of steps."""

import os

import jax

from kithara_lite.console import say
from kithara_lite.errors import UserError


class Profiler:
    """Traces `max_profile_steps` updates, after `skip_first_n_steps` of them.

    Trainer(..., profiler=Profiler("trace", max_profile_steps=3)).train()   # then: xprof trace
    """

    def __init__(
        self,
        output_path: str | os.PathLike[str] = "profiler",
        max_profile_steps: int = 5,
        skip_first_n_steps: int = 5,
        *,
        mode: str = "xplane",
        optional_postfix: str = "",
    ) -> None:
        if mode != "xplane":
            raise UserError(
                "Profiler writes XProf traces alone. For Nsight, run the script under nsys profile."
            )
        if max_profile_steps < 1 or skip_first_n_steps < 0:
            raise UserError(
                "Profiler: max_profile_steps must be 1 or more, and skip_first_n_steps 0 or more."
            )
        self.output_path = os.path.join(output_path, optional_postfix).rstrip("/")
        self.window = (skip_first_n_steps, skip_first_n_steps + max_profile_steps)
        self._tracing = False

    def _reach(self, steps_made: int) -> None:
        """Called with the device idle."""
        if steps_made == self.window[0]:
            jax.profiler.start_trace(self.output_path)
            self._tracing = True
        elif steps_made == self.window[1]:
            self._stop()

    def _stop(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            self._tracing = False
            say(f"Wrote an XProf trace to {self.output_path}")
