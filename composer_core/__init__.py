"""The framework behind Composer. Users import from ``composer``; plugins import the paths listed in ``_paths``."""

from composer_core import _paths

__version__ = "0.1.0"
__getattr__ = _paths.install()
