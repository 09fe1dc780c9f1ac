"""Other libraries' loaders and batches. None of those libraries is imported here before the user has imported it."""

from composer_interop._batches import batch_type
from composer_interop._loaders import adapt_loader

__all__ = ["adapt_loader", "batch_type"]
