"""Looking at other libraries' classes without importing them."""

import sys
from typing import Any


def imported(path: str) -> Any:
    """Return the class at ``module.Name``. If its module is not imported nothing is one, so return no classes."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, ())
