"""Any transformers model as a ComposerModel, with GPT-2, BERT, their metrics, and export for ``from_pretrained``."""

from composer_models_nlp._factories import (
    create_bert_classification,
    create_bert_mlm,
    create_gpt2,
    create_language_model,
    language_model_kind,
)
from composer_models_nlp._metrics import (
    BinaryF1Score,
    LanguageCrossEntropy,
    LanguagePerplexity,
    MaskedAccuracy,
    glue_metrics,
)
from composer_models_nlp._model import HuggingFaceModel
from composer_models_nlp._pretrained import write_huggingface_pretrained_from_composer_checkpoint

__all__ = [
    "BinaryF1Score",
    "HuggingFaceModel",
    "LanguageCrossEntropy",
    "LanguagePerplexity",
    "MaskedAccuracy",
    "create_bert_classification",
    "create_bert_mlm",
    "create_gpt2",
    "create_language_model",
    "glue_metrics",
    "language_model_kind",
    "write_huggingface_pretrained_from_composer_checkpoint",
]
