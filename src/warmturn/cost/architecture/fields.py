"""A configuration's values, under whichever of their names it has them."""

from collections.abc import Mapping
from typing import Any

from warmturn.common.errors import UsageError

_MAX_COUNT = 2**26


class Fields:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self._values = values
        self._origin = origin

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self._origin}: {cause}")

    def get(self, *names: str) -> Any:
        """The value under the first of these names that has one. JSON's null counts as none."""
        return next((self._values[name] for name in names if self._values.get(name) is not None), None)

    def optional(self, *names: str) -> int:
        """A whole number, or 0 where there is none."""
        for name in names:
            value = self._values.get(name)
            if value is not None and not (isinstance(value, int) and 0 <= value <= _MAX_COUNT):
                raise self.error(f"`{name}` must be a whole number from 0 to {_MAX_COUNT}, not {str(value)[:40]}")
            if value:
                return int(value)
        return 0

    def count(self, *names: str) -> int:
        """A whole number that must be there."""
        if not (value := self.optional(*names)):
            raise self.error(f"the cost model needs a `{names[0]}` above 0")
        return value

    def listed(self, *names: str) -> list[Any] | None:
        value = self.get(*names)
        return value if isinstance(value, list) else None

    def of_layer(self, layer: int, *names: str) -> Any:
        """Its entry in a list that has one for each layer, if there is such a list."""
        entries = self.get(*names)
        if not isinstance(entries, list) or not entries:
            return None
        if layer >= len(entries):
            name = next(name for name in names if self.get(name) is entries)
            raise self.error(f"`{name}` must name every layer")
        return entries[layer]

    def within(self, name: str) -> "Fields":
        inner = self._values.get(name)
        return Fields(inner if isinstance(inner, dict) else {}, self._origin)

    def overlaid(self, other: "Fields") -> "Fields":
        return Fields({**self._values, **other._values}, self._origin)

    def preferring(self, **spellings: tuple[str, ...]) -> "Fields":
        """Each of these names takes the value of a more particular one, where that is given."""
        given = {name: value for name, others in spellings.items() if (value := self.get(*others))}
        return self.overlaid(Fields(given, self._origin))
