"""Python arguments that stand for config keys are checked by the same schema."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from kithara_lite.config.section import Section
from kithara_lite.errors import UserError, suggest

S = TypeVar("S", bound=Section)


def load_section(section: type[S], values: Mapping[str, Any], place: str) -> S:
    for key in values:
        if key not in section.model_fields:
            raise UserError(f"{place} takes no {key}. {suggest(key, section.model_fields)}")
    try:
        return section.model_validate(dict(values))
    except ValidationError as error:
        cause = error.errors()[-1]
        subject = f"{cause['loc'][0]} is {cause['input']!r}. " if cause["loc"] else ""
        raise UserError(f"{place}: {subject}{cause['msg'].removeprefix('Value error, ')}") from None
