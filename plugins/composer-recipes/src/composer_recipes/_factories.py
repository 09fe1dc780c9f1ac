"""Import a recipe's ``module:function`` from its own folders, though another recipe has a module of the same name.

The modules keep their plain names, so that they import each other and are pickled as a script's are. One recipe's
are therefore in ``sys.modules`` at a time, and the others' wait here until their recipe is used again.
"""

import ast
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from composer_core.callback import Callback
from composer_core.import_helpers import import_object
from composer_core.logger import Logger
from composer_core.state import State
from composer_recipes._tables import _Tables


@dataclass
class _Scope:
    """The folders that a recipe's code comes from, and what was imported from them. Names are top-level ones."""

    folders: list[str]
    imported: set[str] = field(default_factory=set)
    _earlier: set[str] = field(default_factory=set)
    _waiting: dict[str, ModuleType] = field(default_factory=dict)

    def holds(self, name: str) -> bool:
        """Whether the loaded module of this name lies directly in one of the folders."""
        place = _place(getattr(sys.modules.get(name), "__spec__", None))
        return place is not None and any(place.parent == Path(folder) for folder in self.folders)

    def leave_for(self, other: "_Scope") -> None:
        new = sys.modules.keys() - self._earlier
        own = {name: _loaded_from(name) for name in new if "." not in name and self.holds(name)}
        self._leave_path()
        other.lead_path()
        # The rest came in later, through a function or the caller, and stay if a new import would find the same.
        leaving = {name for name in own if name in self.imported or _place(_find(name)) != own[name]}
        self._waiting = {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in leaving}

    def enter(self) -> None:
        self._earlier = set(sys.modules)
        sys.modules.update({name: one for name, one in self._waiting.items() if _top(name) not in self._earlier})

    def lead_path(self) -> None:
        """The folders stay on the path, as a script's does: dataloader workers may import the modules again."""
        self._leave_path()
        sys.path[:0] = self.folders

    def _leave_path(self) -> None:
        # By identity, because an equal entry is the caller's.
        sys.path[:] = [entry for entry in sys.path if not any(entry is folder for folder in self.folders)]


_scopes: dict[tuple[str, ...], _Scope] = {}  # the last is in use


class OwnModules(Callback):
    """Brings a recipe's modules back when its Trainer is used, because another may have been built since."""

    def __init__(self, recipe: _Tables) -> None:
        self._folders = _folders(recipe)

    def fit_start(self, state: State, logger: Logger) -> None:
        _use(self._folders)

    eval_standalone_start = predict_start = fit_start


def import_factory(name: str, recipe: _Tables) -> Any:
    """Import ``module:function``, or raise ``ImportError`` if one of the caller's modules stands in the way."""
    scope = _use(_folders(recipe))
    _refuse_if_taken(_top(name.partition(":")[0]), scope)
    before = set(sys.modules)
    try:
        return import_object(name)
    finally:
        _adopt([new for new in sys.modules.keys() - before if scope.holds(_top(new))], before, scope)


def _adopt(modules: list[str], before: set[str], scope: _Scope) -> None:
    """Note the recipe's new modules, unless one got another module in place of its neighbour."""
    try:
        for module in modules:
            for needed in set(_imports_of(sys.modules[module])) - sys.stdlib_module_names:
                _refuse_if_taken(needed, scope)
    except ImportError:
        for module in modules:  # or the next attempt would find them, and succeed
            del sys.modules[module]
        raise
    scope.imported |= set(map(_top, modules)) - before


def _folders(recipe: _Tables) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(folder.resolve()) for folder in (recipe.factory_folder, Path.cwd()) if folder))


def _use(folders: tuple[str, ...]) -> _Scope:
    previous = next(reversed(_scopes.values()), None)
    scope = _scopes[folders] = _scopes.pop(folders, _Scope(list(folders)))
    if scope is not previous:
        importlib.invalidate_caches()
        if previous is not None:
            previous.leave_for(scope)
        scope.enter()
    scope.lead_path()
    return scope


def _refuse_if_taken(name: str, scope: _Scope) -> None:
    spec = PathFinder.find_spec(name, scope.folders) if name in sys.modules and name != "__main__" else None
    if spec is None or not spec.has_location:  # a folder without __init__.py gives way to any real module
        return
    if (loaded := _loaded_from(name)) != _place(spec):
        raise ImportError(
            f"{spec.origin} cannot be imported, because this process already has a module {name!r} from "
            f"{loaded or 'elsewhere'}. Rename one of them, or run the recipe in a process of its own."
        )


def _imports_of(module: ModuleType) -> Iterator[str]:
    file = getattr(module, "__file__", None) or ""
    for node in ast.walk(ast.parse(Path(file).read_bytes())) if file.endswith(".py") else ():
        if isinstance(node, ast.Import):
            yield from (_top(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield _top(node.module)


def _find(name: str) -> Any:
    """Unlike ``importlib.util.find_spec``, this pays no heed to what is loaded."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _loaded_from(name: str) -> Path | None:
    return _place(getattr(sys.modules[name], "__spec__", None))


def _place(spec: Any) -> Path | None:
    """A package's folder, or a module's file."""
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return Path(place).parent.resolve() / Path(place).name if place else None


def _top(name: str) -> str:
    return name.partition(".")[0]
