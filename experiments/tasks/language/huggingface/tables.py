"""Reads Parquet and Arrow files, a few rows at a time."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ....errors import UserError
from ...readers.files import Progress
from ..data.files import Placed, blamed_on
from ..data.values import DECODER, WrittenNumber

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_table(path: Path, progress: Progress) -> Iterator[Placed]:
    number, bytes_read = 0, 0
    try:
        with pyarrow.OSFile(str(path)) as file:
            for batch, position in _batches(file):
                kind = pyarrow.struct(batch.schema)
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                        number += 1
                        with blamed_on(place := f"{path}, row {number}"):
                            fields = _as_json(row, kind)
                        yield place, fields
                progress(position - bytes_read)
                bytes_read = position
    except (OSError, ValueError, RecursionError, pyarrow.ArrowException) as error:
        raise UserError(f"Can't read {path} as Parquet or Arrow: {error}. It may be cut short.") from error


def _batches(file: pyarrow.OSFile) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
    """Each with about how many of the file's bytes have been read."""
    signature = file.read_at(4, 0)
    file.seek(8 if signature == b"ARRO" else 0)  # An Arrow file holds a stream, after its signature.
    if signature != b"PAR1":
        yield from ((batch, file.tell()) for batch in pyarrow.ipc.open_stream(file))
        return
    # By default it would hold a whole row group, which is often the whole file.
    streaming = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
    table = pyarrow.parquet.ParquetFile(file, arrow_extensions_enabled=True, **streaming)
    num_rows = 0
    for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
        num_rows += len(batch)
        yield batch, file.size() * num_rows // table.metadata.num_rows


def _as_json(value: Any, kind: pyarrow.DataType) -> Any:
    """The value as JSON lines would hold it."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):  # `datasets` stores a column so when its keys or its types vary.
        with contextlib.suppress(json.JSONDecodeError):  # It leaves a string such as 007 bare, as if that were JSON.
            return DECODER.decode(value)
    if pyarrow.types.is_struct(kind):  # Its objects all have the same fields, filled with null where they had none.
        return {field.name: _as_json(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pyarrow.types.is_map(kind):
        return {str(key): _as_json(item, kind.item_type) for key, item in value}
    if pyarrow.types.is_nested(kind) and isinstance(value, list):
        return [_as_json(item, kind.value_type) for item in value]
    if pyarrow.types.is_floating(kind):  # As a Python float, a float32's 1.1 is 1.100000023841858.
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    return WrittenNumber(f"{value:f}") if pyarrow.types.is_decimal(kind) else value
