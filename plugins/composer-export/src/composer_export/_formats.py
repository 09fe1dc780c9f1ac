"""One writer per format. Each reads its file back, and returns its outputs and the model's own on the sample."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from composer_core.batches import tensors_in
from composer_export._signature import UsedTensors, WholeBatch


def _program(module: nn.Module, inputs: tuple[Any, ...], dynamic_dims: Sequence[int]) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(inputs):
        shapes[tensor] = {dim: torch.export.Dim.AUTO for dim in dynamic_dims if dim < tensor.ndim}
    return torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)


def _write(path: Path, contents: io.BytesIO) -> None:
    """Python writes the file, because torch's own writer aborts the process when the disk is full."""
    with contents, contents.getbuffer() as view, path.open("wb") as file:
        file.write(view)
        file.flush()
        os.fsync(file.fileno())


def _torch_export(model: nn.Module, batch: Any, path: Path, dynamic_dims: Sequence[int] = (0,)) -> tuple[Any, Any]:
    archive = io.BytesIO()
    torch.export.save(_program(WholeBatch(model), (batch,), dynamic_dims), archive)
    _write(path, archive)
    with path.open("rb") as file:
        return torch.export.load(file).module()(batch), WholeBatch(model)(batch)


def _onnx(
    model: nn.Module,
    batch: Any,
    path: Path,
    dynamic_dims: Sequence[int] = (0,),
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    onnx_opset_version: int | None = None,
) -> tuple[Any, Any]:
    import onnxruntime  # slow to import, and only this format needs it

    onnxruntime.disable_telemetry_events()
    module = UsedTensors(model, batch)
    names, inputs = list(input_names or module.inputs), tuple(module.inputs.values())
    if len(names) != len(inputs):
        raise ValueError(f"input_names has {len(names)} names, and the model reads {list(module.inputs)}.")
    expected, exported = module(*inputs), _program(module, inputs, dynamic_dims)
    exported.example_inputs = None  # from these torch 2.9 makes checks of the shapes that it then cannot convert
    program: Any = torch.onnx.export(
        exported,
        input_names=names,
        output_names=output_names or (list(expected) if isinstance(expected, dict) else ["output"]),
        opset_version=onnx_opset_version,
        verbose=False,
    )
    _write(path, io.BytesIO(program.model_proto.SerializeToString()))
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    feed = {wanted.name: inputs[names.index(wanted.name)].numpy() for wanted in session.get_inputs()}
    return [torch.from_numpy(array) for array in session.run(None, feed)], expected


def _torchscript(model: nn.Module, batch: Any, path: Path) -> tuple[Any, Any]:
    batch = tuple(batch) if isinstance(batch, list) else batch
    archive = io.BytesIO()
    torch.jit.save(torch.jit.trace(WholeBatch(model).eval(), (batch,), strict=False, check_trace=False), archive)
    _write(path, archive)
    return torch.jit.load(str(path))(batch), WholeBatch(model)(batch)


WRITERS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "torch_export": _torch_export,
    "onnx": _onnx,
    "torchscript": _torchscript,
}
