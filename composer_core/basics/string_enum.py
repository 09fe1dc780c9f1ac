"""Enums whose members can be written as strings."""

from __future__ import annotations

from enum import Enum
from typing import Any


class StringEnum(str, Enum):
    """An enum that is built from its values or names in any letter case, and equals its value."""

    __hash__ = str.__hash__

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if isinstance(value, str):
            for member in cls:
                if value.lower() in (member.value.lower(), member.name.lower()):
                    return member
        choices = ", ".join(repr(member.value) for member in cls)
        raise ValueError(f"{value!r} is not a valid {cls.__name__}. Use one of {choices}.")
