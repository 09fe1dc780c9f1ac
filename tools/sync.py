"""Derive everything that follows from ``plugins/*``: boilerplate, type stubs, the catalogue and the import rules."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import tomlkit
import workspace
from packaging.requirements import Requirement
from stubs import stub_files
from workspace import CORE, ROOT, VERSION, Package

MARKER = "# Everything below is written by tools/sync.py.\n"
LAYERS = ["testing", "trainer", "step | checkpoint", "data", "engine", "basics", "_paths"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugins", nargs="*", help="fill in only these plugins' boilerplate (default: all)")
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if something is out of date")
    args = parser.parse_args()
    with workspace.lock("sync"):
        plugins, unusable = workspace.plugins()
        chosen = [package for package in workspace.select(args.plugins) if package.name != CORE]
        files = shared_files(plugins)
        for plugin in chosen if args.plugins else plugins:
            files[plugin.folder / "pyproject.toml"] = plugin_pyproject(plugin, {other.name for other in plugins})
            files[plugin.source / "py.typed"] = ""
        stale = [path for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
        for path in stale:
            if not args.check:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(files[path], encoding="utf-8")
            print(f"{'Out of date, run `make sync`:' if args.check else 'Wrote'} {path.relative_to(ROOT)}")
    if args.plugins:
        return int(args.check and bool(stale))
    for name, problem in unusable.items():
        print(f"Skipped plugins/{name}: {problem}", file=sys.stderr)
    return int(args.check and bool(stale or unusable))


def shared_files(plugins: list[Package]) -> dict[Path, str]:
    by_hand = (ROOT / "pyproject.toml").read_text("utf-8").partition(MARKER)[0]
    return {
        ROOT / "pyproject.toml": by_hand + MARKER + import_rules(plugins),
        ROOT / "composer_core/basics/catalogue.json": catalogue(plugins),
        **stub_files([workspace.core(), *plugins]),
    }


def plugin_pyproject(plugin: Package, siblings: set[str]) -> str:
    """Complete a plugin's pyproject.toml, keeping whatever else its author wrote."""

    def pinned(line: str) -> str:
        name = Requirement(line).name
        return f"{name}=={VERSION}" if name == CORE or name in siblings else line

    written = workspace.read_toml(plugin.folder / "pyproject.toml")
    project = {
        "name": plugin.name,
        "version": VERSION,
        "description": "",
        **({"readme": "README.md"} if (plugin.folder / "README.md").exists() else {}),
        "license": "Apache-2.0",
        "requires-python": workspace.core().project["requires-python"],
    }
    project |= {key: value for key, value in plugin.project.items() if key not in ("version", "requires-python")}
    project["dependencies"] = list(dict.fromkeys(map(pinned, [CORE, *project.get("dependencies", [])])))
    for extra, lines in project.get("optional-dependencies", {}).items():
        project["optional-dependencies"][extra] = [pinned(line) for line in lines]
    build_system = {"requires": ["hatchling>=1.27"], "build-backend": "hatchling.build"}
    others = {key: value for key, value in written.items() if key not in ("build-system", "project")}
    document = {"build-system": build_system, "project": project, **others}
    # An up-to-date file stays as it is, with its comments.
    return (plugin.folder / "pyproject.toml").read_text("utf-8") if document == written else tomlkit.dumps(document)


def catalogue(plugins: list[Package]) -> str:
    """Which package has which name, for the error about a first-party name that is not installed."""
    kinds: dict[str, dict[str, str]] = {}
    for plugin in plugins:
        for group, names in plugin.project.get("entry-points", {}).items():
            if group.startswith("composer."):
                kinds.setdefault(group.removeprefix("composer."), {}).update(dict.fromkeys(names, plugin.name))
    return json.dumps(kinds, indent=2, sort_keys=True) + "\n"


def import_rules(plugins: list[Package]) -> str:
    """import-linter's settings: ``composer -> composer_core <- plugins``, the core's layers, and no circle."""
    modules = {plugin.name: plugin.module for plugin in plugins}
    inside = [*ROOT.glob("composer_core/_[a-z]*.py"), *ROOT.glob("composer_core/*/*[a-z].py")]
    private = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in inside)
    declared = [
        f"{plugin.module}{below} -> {modules[name]}{inside}"
        for plugin in plugins
        for name in plugin.dependency_names
        if name in modules
        for below in ("", ".**")
        for inside in ("", ".**")
    ]
    packages = _one_per_line(["composer", "composer_core", *modules.values()])
    contracts: list[dict[str, Any]] = [
        {
            "name": "The namespace and the plugins build on the core, and on each other only where declared",
            "type": "layers",
            "layers": [" | ".join(["composer", *modules.values()]), "composer_core"],
            "ignored_imports": _one_per_line(declared),
            "unmatched_ignored_imports_alerting": "none",
        },
        {
            "name": "Plugins use only the core's public modules",
            "type": "protected",
            "protected_modules": _one_per_line(private),
            "allowed_importers": ["composer", "composer_core"],
        },
        {
            "name": "Each layer of the core imports only those below it",
            "type": "layers",
            "containers": ["composer_core"],
            "layers": LAYERS,
            "exhaustive": True,
        },
        {"name": "No modules import each other in a circle", "type": "acyclic_siblings", "ancestors": packages},
    ]
    return tomlkit.dumps({"tool": {"importlinter": {"root_packages": packages, "contracts": contracts}}})


def _one_per_line(items: list[str]) -> Any:
    array = tomlkit.array()
    array.extend(items)
    return array.multiline(True)


if __name__ == "__main__":
    sys.exit(main())
