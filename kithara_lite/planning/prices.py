"""What a chip costs."""

import math
from collections.abc import Sequence

from kithara_lite.errors import UserError
from kithara_lite.planning.hardware import CHIPS, Slice

# US dollars for a chip and an hour, on demand in US regions. docs/hardware.md says where they are from.
DATE = "September 2026"
LIST_PRICES = {"v4": 3.22, "v5e": 1.20, "v5p": 4.20, "v6e": 2.70, "tpu7x": 12.00}


def given_prices(flags: Sequence[str], tpu: Slice | None) -> dict[str, float]:
    """Read each `--price`: `v6e=1.35`, or with `--tpu` the number alone."""
    prices = {}
    for flag in flags:
        generation, _, number = flag.lower().rpartition("=")
        generation = generation or (tpu.generation if tpu else "")
        try:
            price = float(number)
        except ValueError:
            price = math.nan
        if generation not in CHIPS or not 0 <= price < math.inf:
            raise UserError(
                f"--price is {flag!r}. Give dollars for a chip and an hour, such as v6e=1.35, or with --tpu "
                f"the number alone. The generations are {', '.join(CHIPS)}."
            )
        prices[generation] = price
    return prices
