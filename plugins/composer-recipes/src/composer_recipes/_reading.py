"""Read a recipe from a file or the bundle, and a ``KEY=VALUE`` setting from the command line."""

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Any

import charset_normalizer
import tomli

from composer_recipes._limits import MOST_BYTES, TOO_DEEP, TOO_LARGE, excess, has_too_deep_a_key
from composer_recipes._names import match, nearest
from composer_recipes._recipe import FORMAT_VERSION, Recipe
from composer_recipes._tables import RecipeError

_BUNDLE = Path(__file__).with_name("bundled")
_TEMPLATE = re.compile(r"\{\{|\{\w+\}|\{\w+[:!][^{}\s]*\}.")  # a name's template starts so, and no TOML table does
_KEPT_OR_NO_BREAK_SPACE = re.compile(
    r'''("""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*"?|'''
    r"""'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*)|\xa0""",
    re.DOTALL,
)


def bundled_recipes() -> list[str]:
    """List the names of the recipes that come with this package."""
    return sorted(path.stem for path in _BUNDLE.glob("*.toml"))


def load_recipe(source: str | os.PathLike[str]) -> Recipe:
    """Read a TOML file, or else the bundled recipe of that name."""
    name = os.fspath(source)
    path = _locate(name)
    document = _parse(_decode(_read(path, name), name), name)
    version = document.pop(match("version", document) or "", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise RecipeError(
            f"{name}: it has version {version!r} of the recipe format, and this composer-recipes reads version "
            f"{FORMAT_VERSION}. Upgrade composer-recipes."
        )
    factory_folder = str(document.pop(match("factory_folder", document) or "", "."))
    return Recipe(document, name, (path.parent / factory_folder).resolve())


def parse_setting(setting: str) -> tuple[str, Any]:
    """Split ``KEY=VALUE``. The value is read as TOML, or else as text; an empty one is None."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        raise RecipeError(f"Expected KEY=VALUE, such as trainer.max_duration=2ep, and got {setting!r}.")
    if not text or text.lower() in ("true", "false"):
        return key, text.lower() == "true" if text else None
    try:
        value = tomli.loads(f"value = {text}")["value"]
    except RecursionError:
        raise RecipeError(f"The value of {key[:80]}: {TOO_DEEP}") from None
    except tomli.TOMLDecodeError as error:
        if text[0] in "[{" and not _TEMPLATE.match(text):
            raise RecipeError(f"The value in {setting[:200]!r} is not a TOML array or table: {error.msg}.") from error
        with contextlib.suppress(ValueError):
            return key, float(text) if "." in text else text  # TOML has no `.5`
        return key, text
    # TOML would also find a date in `2025-01-31`, and a comment in `1 # 2`.
    return key, value if isinstance(value, str | list | dict) or (
        isinstance(value, int | float) and "#" not in text
    ) else text


def _read(path: Path, name: str) -> bytes:
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise RecipeError(f"{name}: {TOO_LARGE}")
    return raw


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if os.path.exists(path) and not path.is_dir():
        return path
    if bundled := match(name, bundled_recipes()):
        return _BUNDLE / f"{bundled}.toml"
    neighbours = [str(neighbour) for neighbour in path.parent.glob("*.toml")] + [str(n) for n in path.glob("*.toml")]
    close = nearest(name, [*bundled_recipes(), *neighbours])
    hint = f"Did you mean {close!r}?" if close else f"The bundled ones are {', '.join(bundled_recipes())}."
    raise RecipeError(f"{name} is neither a file nor a bundled recipe. {hint}")


def _decode(raw: bytes, name: str) -> str:
    """Accept what editors on Windows write: a byte-order mark, UTF-16, and any line ending."""
    # UTF-16 and UTF-32 count only with a mark. No code pages: nothing tells those apart for sure.
    found = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=math.inf).best()
    if found is None:
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise RecipeError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, name: str) -> dict[str, Any]:
    # Text copied from a web page has no-break spaces. Those inside quotes are kept.
    text = _KEPT_OR_NO_BREAK_SPACE.sub(lambda found: found[1] or " ", text)
    if has_too_deep_a_key(text):
        raise RecipeError(f"{name}: {TOO_DEEP}")
    try:
        document = tomli.loads(text)
    except RecursionError:
        raise RecipeError(f"{name}: {TOO_DEEP}") from None
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:120]
        place = f"{name}, line {error.lineno}, column {error.colno}"
        raise RecipeError(f"{place}: {line!r} is not valid TOML ({error.msg[:200]}). {_cure(line)}") from error
    except ValueError as error:  # Python's own limit on an integer's digits
        raise RecipeError(f"{name}: a number has too many digits.") from error
    if too_much := excess(document):
        raise RecipeError(f"{name}: {too_much}")
    return document


def _cure(line: str) -> str:
    if line.startswith("```"):
        return "Remove the Markdown fence."
    if "\\" in line:
        return "Put text with backslashes in single quotes."
    return "Write key = value, with text in straight quotes, a decimal point, and true and false in lower case."
