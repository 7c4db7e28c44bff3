"""Reads Parquet."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from gpuflow.data.tables.table import Batch, batch_rows, check_width, clean, trimmed
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError

_RECORDS_AT_ONCE = 256


class ParquetTable:
    usual_decimal: str | None = "."

    def __init__(self, open_file: Opener, path: str) -> None:
        self.path, self._open_file = path, open_file
        with self._parquet() as file:
            self._fields = {clean(field.name): field for field in file.schema_arrow}
        self.columns = list(self._fields)
        check_width(path, len(self.columns))
        self.typed: Collection[str] = {
            name
            for name, field in self._fields.items()
            if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
        }

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        stored = [self._fields[name].name for name in columns]
        with self._parquet() as file:
            first = 1
            for batch in file.iter_batches(batch_rows(len(columns)), columns=stored):
                cells = {name: self._text(name, batch[self._fields[name].name]) for name in columns}
                yield Batch(range(first, first + len(batch)), cells)
                first += len(batch)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the rows as they are stored, with their lists and structures."""
        with self._parquet() as file:
            for batch in file.iter_batches(_RECORDS_AT_ONCE):
                yield from batch.to_pylist()

    def _text(self, name: str, values: pa.Array) -> pa.Array:
        """Convert a typed column to text, so that Parquet and CSV are read by the same rules."""
        try:
            return trimmed(values.cast(pa.string()).fill_null(""))
        except pa.ArrowException:
            raise FormatError(
                f"{self.path}, column {name}: {values.type} is neither numbers nor text. "
                "Add it to data.drop."
            ) from None

    @contextmanager
    def _parquet(self) -> Iterator[pa.parquet.ParquetFile]:
        from pyarrow import parquet

        with self._open_file(self.path) as raw:
            try:
                yield parquet.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False)
            except pa.ArrowInvalid as error:
                raise FormatError(f"{self.path} is truncated or is not Parquet ({error})") from None
