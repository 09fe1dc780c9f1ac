"""The public import paths, such as ``composer_core.time``. They stay as they are, whichever layer holds the module."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODULES_BY_LAYER = {
    "basics": """batches data_spec device discovery dist file_helpers hooks import_helpers iter_helpers loss metrics
        module_surgery precision reproducibility serializable string_enum targets time""",
    "engine": """advice algorithm callback classifier evaluator event hookspecs interval logger model parallel
        schedule stages state weights""",
    "data": "loader",
    "checkpoint": "export",
}
_PUBLIC_LAYERS = ("engine", "checkpoint", "trainer", "testing")

MOVED = {
    f"composer_core.{name}": f"composer_core.{layer}.{name}"
    for layer, names in _MODULES_BY_LAYER.items()
    for name in names.split()
}
PUBLIC = sorted([*MOVED, *(f"composer_core.{layer}" for layer in _PUBLIC_LAYERS)])


class _Finder(MetaPathFinder, Loader):
    """Makes a public path a second name for the module in its layer."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def _attribute(name: str) -> ModuleType:
    if f"composer_core.{name}" not in MOVED:
        raise AttributeError(f"module 'composer_core' has no attribute {name!r}")
    return importlib.import_module(f"composer_core.{name}")


def install() -> Callable[[str], ModuleType]:
    """Make the public paths importable, and return the package's ``__getattr__``."""
    sys.meta_path.insert(0, _Finder())
    return _attribute
