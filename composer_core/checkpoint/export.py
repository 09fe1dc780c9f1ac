"""Handing a trained model to the plugin that exports it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from composer_core.basics import dist
from composer_core.basics.file_helpers import format_name
from composer_core.basics.hooks import call_hook
from composer_core.basics.reproducibility import seed_context
from composer_core.engine.state import State
from composer_core.engine.weights import eval_mode, evaluation_weights


def check_export(state: State, save_format: str, save_path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """Refuse an export that is sure to fail, without running the model."""
    if state.parallelism.is_sharded:
        raise ValueError("A sharded model cannot be exported. Save it, and export from one process with load_path.")
    format_name(save_path, state.run_name, state.timestamp)
    if not any(call_hook("can_export", save_format=str(save_format), options=options)):
        raise ValueError(
            f"No plugin exports {save_format!r}. composer-export writes 'torch_export' and 'onnx', and another plugin "
            "offers its formats through the can_export hook."
        )


def export_state(
    state: State, save_format: str, save_path: str | os.PathLike[str], sample_input: Any = None, **options: Any
) -> str:
    """Export the run's model with its evaluation weights, from rank 0, and return where it went.

    ``sample_input`` is a batch, and defaults to the last one. ``options`` go to the exporter.
    """
    check_export(state, save_format, save_path, options)

    def export() -> str:
        written = call_hook(
            "export_model",
            model=state.model,
            save_format=str(save_format),
            save_path=format_name(save_path, state.run_name, state.timestamp),
            sample_input=state.batch if sample_input is None else state.device.batch_to_device(sample_input),
            options=options,
        )
        if written is None:
            raise ValueError(f"The plugin that offers {save_format!r} wrote nothing. Check its export_model hook.")
        return str(written)

    with seed_context(), evaluation_weights(state), eval_mode(state.model):
        return dist.from_rank_zero(export)
