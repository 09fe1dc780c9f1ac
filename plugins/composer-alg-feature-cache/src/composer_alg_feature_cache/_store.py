"""Every sample's features and other fields, in memory or in a file, and batches made of them again."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


class Room:
    """Hands out memory up to a limit, and then files in a folder."""

    def __init__(self, limit: float, folder: str | os.PathLike[str] | None) -> None:
        self._left, self.folder = limit, folder or tempfile.gettempdir()

    def take(self, size: int) -> IO[bytes] | None:
        """Return a file that vanishes with the process, or ``None`` if ``size`` bytes fit in memory."""
        if size <= self._left:
            self._left -= size
            return None
        os.makedirs(self.folder, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.folder, buffering=0)


class _Column:
    """Rows of one shape, written in order and then read in any."""

    def __init__(self, rows: int, like: Tensor, room: Room) -> None:
        self._shape, self._dtype, self._room, self._written = (rows, *like.shape[1:]), like.dtype, room, 0
        self._file = room.take(rows * like[0].nbytes)
        self.rows = torch.empty(self._shape if self._file is None else 0, dtype=like.dtype)

    def append(self, rows: Tensor) -> None:
        if rows.shape[1:] != self._shape[1:]:
            raise ValueError(
                f"FeatureCache found samples of the shapes {self._shape[1:]} and {tuple(rows.shape[1:])}. Give them "
                "all one size. Only fields that are as long as the attention_mask may vary."
            )
        first, self._written = self._written, self._written + len(rows)
        if self._file is None:
            self.rows[first : self._written] = rows
            return
        try:
            rows.contiguous().view(-1).view(torch.uint8).numpy().tofile(self._file)
        except OSError as error:
            cure = "Make room there, or give FeatureCache another folder."
            raise OSError(f"The features cannot be written in {self._room.folder}: {error}. {cure}") from error
        if self._written == self._shape[0]:
            with self._file as file:
                self.rows = torch.from_numpy(np.memmap(file, np.uint8, "c")).view(self._dtype).view(self._shape)


class Store:
    """Takes all samples' fields in ``order``. Those in ``padding`` are kept without it, by the samples' ``lengths``."""

    def __init__(self, order: Tensor, lengths: Tensor | None, padding: Mapping[Any, float], room: Room) -> None:
        self._padding, self._room, self._count = padding, room, 0
        self._columns: dict[Any, _Column] = {}
        self._places = order.argsort()
        self._lengths = torch.ones_like(order) if lengths is None else lengths[order]
        self._starts = self._lengths.cumsum(0) - self._lengths

    def append(self, fields: Mapping[Any, Tensor]) -> None:
        """Add the next samples."""
        first, self._count = self._count, self._count + len(next(iter(fields.values())))
        for key, tensor in fields.items():
            is_padded = key in self._padding
            rows = tensor[is_token(self._lengths[first : self._count], tensor.shape[1])] if is_padded else tensor
            if key not in self._columns:
                total = self._lengths.sum() if is_padded else len(self._places)
                self._columns[key] = _Column(int(total), rows, self._room)
            self._columns[key].append(rows)

    def gather(self, indices: Sequence[int]) -> dict[Any, Tensor]:
        """Return the fields of these samples, padded to the longest."""
        places = self._places[list(indices)]
        real = is_token(self._lengths[places], int(self._lengths[places].max()))
        tokens = (self._starts[places, None] + torch.arange(real.shape[1]))[real]
        fields = {}
        for key, column in self._columns.items():
            if key in self._padding:
                fields[key] = column.rows.new_full((*real.shape, *column.rows.shape[1:]), self._padding[key])
                fields[key][real] = column.rows[tokens]
            else:
                fields[key] = column.rows[places]
        return fields


def is_token(lengths: Tensor, width: int) -> Tensor:
    """Return the mask of rows that are padded on the right."""
    return torch.arange(width) < lengths[:, None]
