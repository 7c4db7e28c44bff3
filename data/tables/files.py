"""Opens a table file of any kind."""

from __future__ import annotations

from collections.abc import Collection

from gpuflow.core.job.data import Data
from gpuflow.data.tables.parquet import ParquetTable
from gpuflow.data.tables.table import Table
from gpuflow.data.tables.text import TextTable
from gpuflow.training.formats.array_files import Opener
from gpuflow.training.formats.files import FormatError


def open_table(open_file: Opener, path: str, known_columns: Collection[str], data: Data) -> Table:
    """Open a table of any format. `known_columns` tell its header from title rows above it."""
    with open_file(path) as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0":
        raise FormatError(
            f"{path} is an old or password-protected spreadsheet. Save it as .xlsx or CSV."
        )
    if magic == b"PK\x03\x04":
        from gpuflow.data.tables.workbook import SheetTable

        return SheetTable(open_file, path, known_columns, data.sheet)
    if magic == b"PAR1" or path.lower().endswith((".parquet", ".pq")):
        return ParquetTable(open_file, path)
    return TextTable(open_file, path, known_columns, data.encoding)
