"""The keys that name scoring functions."""

from typing import Annotated

from pydantic import AfterValidator

from kithara_lite.errors import UserError
from kithara_lite.scoring.scorers import scorer_names


def _known(entries: list[str]) -> list[str]:
    try:
        scorer_names(entries, "")
    except UserError as error:  # the key is put before the message
        raise ValueError(str(error).lstrip(": ")) from None
    return entries


Scorers = Annotated[list[str], AfterValidator(_known)]
