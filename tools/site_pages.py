"""An MkDocs hook that adds the pages which live outside ``docs/``: the READMEs, the examples and the API reference."""

import posixpath
import re
import runpy
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/README.md"))
PATHS = runpy.run_path(str(ROOT / "composer_core/_paths.py"))
MODULES = [*PATHS["PUBLIC"], *(name.replace("-", "_") for name in PLUGINS)]
LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")


def on_config(config: Any) -> None:
    config.nav.append({"Packages": [{name: f"plugins/{name}/README.md"} for name in PLUGINS]})
    config.nav.append({"API reference": [{name: f"reference/{name}.md"} for name in MODULES]})
    sources = [ROOT, *(ROOT / "plugins" / name / "src" for name in PLUGINS)]
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = list(map(str, sources))


def on_files(files: Files, config: Any) -> None:
    for path in [ROOT / "README.md", ROOT / "LICENSE", *ROOT.glob("plugins/*/README.md"), *ROOT.glob("examples/*.*")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    for name in MODULES:
        content = f"::: {PATHS['MOVED'].get(name, name)}\n    options:\n      heading: {name}\n      toc_label: {name}"
        files.append(File.generated(config, f"reference/{name}.md", content=content))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Rewrite links that are written for the repository, since the site has the contents of ``docs/`` at its top."""
    site_folder = posixpath.dirname(page.file.src_uri)
    own_folder = site_folder if page.file.generated_by else posixpath.join("docs", site_folder)

    def on_the_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(own_folder, link[0]))
        return posixpath.relpath(target.removeprefix("docs/"), site_folder or ".")

    return LINK.sub(on_the_site, markdown)
