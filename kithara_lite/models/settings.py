"""Typed reading of a JSON config. Reads are tracked, so that a key which nothing read can be refused."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from kithara_lite.errors import UserError

_LARGEST_COUNT = 2**31
_LARGEST_NUMBER = 1e30


class Settings:
    """`Settings(config, defaults).count("hidden_size")`. As in transformers, null overrides a default."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._defaults = defaults
        self._prefix = prefix
        self._read: set[str] = set()

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key, self._defaults.get(key))

    def count(self, key: str, fallback: int | None = None, most: int = _LARGEST_COUNT, least: int = 1) -> int:
        value = fallback if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"must be a whole number from {least} to {most}")
        return value

    def number(self, key: str, fallback: float | None = None) -> float:
        value = fallback if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < _LARGEST_NUMBER:
            self.refuse(key, "must be a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str) -> bool:
        if not isinstance(self.get(key), bool | None):
            self.refuse(key, "must be true or false")
        return bool(self.get(key))

    def choice(self, key: str, choices: Collection[str]) -> str:
        if not isinstance(self.get(key), str) or self.get(key) not in choices:
            self.refuse(key, f"must be one of {', '.join(choices)}")
        return self.get(key)

    def mapping(self, key: str) -> dict[str, Any]:
        if not isinstance(self.get(key), dict | None):
            self.refuse(key, "must be an object or null")
        return dict(self.get(key) or {})

    def unread(self, harmless: Collection[str] = ()) -> list[str]:
        """The keys that are switched on, were never read, and match none of the `harmless` patterns."""
        return [
            key
            for key, value in self._values.items()
            if value and key not in self._read and not any(fnmatchcase(key, one) for one in harmless)
        ]

    def refuse_unread(self, reason: str, harmless: Collection[str] = ()) -> None:
        for key in self.unread(harmless):
            self.refuse(key, reason)

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise UserError(f"{self._prefix}{key} is {self.get(key)!r:.80}, but {reason}.")
