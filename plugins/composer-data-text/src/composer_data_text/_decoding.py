"""Reading a text file a piece at a time."""

from __future__ import annotations

import codecs
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

_HEAD, _PIECE = 4096, 1 << 16
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]  # no code pages: nothing tells those apart for sure
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"N" * 8)  # so that a head never ends in half a character
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")  # not white space, nor the escape that colours a log
_JOINS_NOTHING_BEFORE = re.compile(r"[\r -\u02ff\u4e00-\u9fff]")
_CURE = "Save it as UTF-8, or name its encoding, as in encoding='cp1252' or encoding='utf-16-le'."


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text without a byte-order mark, with line feeds, and with accents joined to their letters."""
    for number, piece in enumerate(_recut(_decoded(path, encoding))):
        piece = piece if number else piece.lstrip("\ufeff")
        yield unicodedata.normalize("NFC", piece.replace("\r\n", "\n").replace("\r", "\n"))


def _encoding_of(head: bytes) -> str:
    """Text is UTF-8, unless it has another's mark or is mostly Latin letters as UTF-16, which no UTF-8 text is."""
    matches = charset_normalizer.from_bytes(
        head.translate(_NO_SURROGATES),
        steps=1,
        chunk_size=16,
        threshold=math.inf,  # how tidy the text looks is beside the point
        cp_isolation=_WIDE,
        preemptive_behaviour=False,
    )
    sure = (one for one in matches if one.bom or len(str(one).encode("latin-1", "ignore")) > len(str(one)) / 2)
    return next((one.encoding.replace("_", "-") for one in sure), "utf-8")


def _decoded(path: Path, given: str | None) -> Iterator[str]:
    with path.open("rb") as file:
        content, done = file.read(_PIECE), 0
        encoding = given or _encoding_of(content[:_HEAD])
        decoder = _decoder(encoding, content)
        while content:
            following = file.read(_PIECE)
            try:
                text = decoder.decode(content, final=not following)
            except UnicodeDecodeError as error:
                place = done + len(content) - len(error.object) + error.start
                raise ValueError(f"{path} is not {encoding} text (see byte {place}). {_CURE}") from None
            if "\0" in text:
                raise ValueError(f"{path} has zero bytes, so it is not {encoding} text. {_CURE}")
            if not (given or done) and encoding == "utf-8":
                _refuse_control_characters(text[:_HEAD], path)
            yield text
            content, done = following, done + len(content)


def _decoder(encoding: str, start: bytes) -> codecs.IncrementalDecoder:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # unlike codecs, this refuses those that are not for text
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}. Use a name such as 'utf-8' or 'cp1252'.") from None
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):  # read in pieces, these two would insist on a mark
        name += "-be" if start.startswith("\ufeff".encode(f"{name}-be")) else "-le"
    return codecs.getincrementaldecoder(name)()


def _refuse_control_characters(start: str, path: Path) -> None:
    """In UTF-16, every other byte of Greek, Cyrillic, Arabic or Thai is a control character, which is valid UTF-8."""
    if len(_CONTROL.findall(start)) > len(start) / 20:
        raise ValueError(f"{path} has so many control characters that it may not be utf-8 text. {_CURE}")


def _recut(pieces: Iterator[str]) -> Iterator[str]:
    """Move each cut on to where it parts neither a letter from its accent nor a CR from its LF."""
    held = [next(pieces, "")]
    for piece in pieces:
        if found := _JOINS_NOTHING_BEFORE.search(piece):
            yield "".join([*held, piece[: found.start()]])
            held, piece = [], piece[found.start() :]
        held.append(piece)
    yield "".join(held)
