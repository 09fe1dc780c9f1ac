"""Opening a URL that we have shown with its password masked."""

from __future__ import annotations

import re

_LOGIN = re.compile(r"(?P<user>\w+://[^/:@]*):(?P<password>[^/]+)@(?P<host>[\w.:\[\]-]*)")
_MASK = "***"
_known: dict[tuple[str, str], str] = {}


def unmasked(url: str) -> str:
    """Note a URL's password, or put it back where it was masked, so that a location that we gave out still opens."""
    if not (login := _LOGIN.match(url)):
        return url
    account = login["user"], login["host"]
    if login["password"] != _MASK:
        _known[account] = login["password"]
    elif account not in _known:
        raise ValueError(f"The password in {url} is masked. Write it in place of the stars.")
    return url[: login.start("password")] + _known[account] + url[login.end("password") :]
