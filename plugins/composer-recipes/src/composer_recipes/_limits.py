"""How large a recipe may be. Each limit is far above real use, and keeps a wrong file from costing time or memory."""

import re
from typing import Any

MOST_BYTES = 1 << 20
MOST_LEVELS = 64
LONGEST_NAME = 255

TOO_LARGE = f"it is larger than a recipe may be ({MOST_BYTES >> 20} MiB). Is it the right file?"
TOO_DEEP = f"its tables and arrays are nested more than {MOST_LEVELS} levels deep. Flatten them."

_KEY_PART = r"""(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')"""
_DEEP_KEY = re.compile(rf"^[ \t\[]*(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MOST_LEVELS}}}", re.MULTILINE)


def has_too_deep_a_key(text: str) -> bool:
    """Asked before parsing, because the parser's time grows with the square of a dotted key's length."""
    return _DEEP_KEY.search(text) is not None


def excess(value: Any, level: int = 0) -> str | None:
    """Say which limit a recipe's tables pass, if any."""
    if not isinstance(value, dict | list | tuple):
        return None
    if level > MOST_LEVELS:
        return TOO_DEEP
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str) and len(key) > LONGEST_NAME:
            return f"the name {key[:20]!r}... has {len(key)} characters, and the limit is {LONGEST_NAME}. Shorten it."
        if found := excess(inner, level + 1):
            return found
    return None
