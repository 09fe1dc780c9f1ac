"""Fine-tune a pretrained model on a folder of images or a table of texts, and use the result."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Run", "TimeLimit", "finetune", "labelled_data", "load_run", "pretrained"]

# Looked up late, so that `composer --help` does not wait for torch.
_MODULES = {
    "Run": "_run",
    "TimeLimit": "_limit",
    "finetune": "_finetuning",
    "labelled_data": "_loading",
    "load_run": "_run",
    "pretrained": "_model",
}

if TYPE_CHECKING:
    from composer_finetune._finetuning import finetune
    from composer_finetune._limit import TimeLimit
    from composer_finetune._loading import labelled_data
    from composer_finetune._model import pretrained
    from composer_finetune._run import Run, load_run
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
