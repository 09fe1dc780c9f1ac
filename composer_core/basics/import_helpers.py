"""Import an object by name, and report a missing optional package."""

import pkgutil
from typing import Any

__all__ = ["MissingConditionalImportError", "import_object"]


class MissingConditionalImportError(ImportError):
    """The feature ``extra_deps_group`` needs the package ``conda_package``, which is not installed.

    The advice is to use pip, and also conda unless ``conda_channel`` is None.
    """

    def __init__(self, extra_deps_group: str, conda_package: str, conda_channel: str | None = "conda-forge") -> None:
        conda = f" or `conda install -c {conda_channel} {conda_package}`" if conda_channel else ""
        super().__init__(f"{extra_deps_group} support needs {conda_package}. Run `pip install {conda_package}`{conda}.")


def import_object(name: str) -> Any:
    """Import and return ``"package.module:attribute"``."""
    module, colon, attribute = name.partition(":")
    if not (module and colon and attribute):
        raise ValueError(f"Expected 'module:attribute', such as 'torch.optim:SGD', and got {name!r}.")
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ImportError(f"Cannot import {name!r}: {error}") from error
