"""Four changes to a transformer that modded-nanogpt found to shorten training."""

from composer_alg_modern_transformer._method import ModernTransformer, apply_modern_transformer

__all__ = ["ModernTransformer", "apply_modern_transformer"]
