"""Fine-tune a pretrained model on images, texts or chats, and use the result."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["LanguageRun", "Run", "TimeLimit", "finetune", "labelled_data", "language_data", "load_run", "pretrained"]

# Looked up late, so that `composer --help` does not wait for torch.
_MODULES = {
    "LanguageRun": "_language.run",
    "Run": "_run",
    "TimeLimit": "_limit",
    "finetune": "_finetuning",
    "labelled_data": "_loading",
    "language_data": "_language.loading",
    "load_run": "_run",
    "pretrained": "_model",
}

if TYPE_CHECKING:
    from composer_finetune._finetuning import finetune
    from composer_finetune._language.loading import language_data
    from composer_finetune._language.run import LanguageRun
    from composer_finetune._limit import TimeLimit
    from composer_finetune._loading import labelled_data
    from composer_finetune._model import pretrained
    from composer_finetune._run import Run, load_run
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
