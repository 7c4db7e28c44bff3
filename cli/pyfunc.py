"""Implements `gpuflow predict` for MLflow, which calls `_load_pyfunc` with the model's folder."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuflow.core.job.data import Data
from gpuflow.data.tables.inputs import read_rows
from gpuflow.training.formats.arrays import Array
from gpuflow.training.formats.model import ModelDescription
from gpuflow.training.trainer.inference import predictor_for

_BATCH = 64


def _load_pyfunc(path: str) -> _Model:
    return _Model(Path(path))


class _Model:
    def __init__(self, folder: Path) -> None:
        description = ModelDescription.load(folder)
        self._predictor, self._data = predictor_for(folder, description), description.job["data"]

    def predict(self, model_input: Any, params: Any = None) -> Any:
        batches = self._batches(model_input) if len(model_input) else ()
        answers = [answer for batch in batches for answer in self._predictor.predict(batch)]
        index = model_input.index if isinstance(model_input, pd.DataFrame) else None
        return pd.DataFrame(answers, index, list(self._predictor.task.prediction_columns))

    def _batches(self, given: Any) -> Iterator[Any]:
        kind = self._predictor.preprocessing["kind"]
        if kind == "table":
            yield from self._rows(given)
            return
        for start in range(0, len(given), _BATCH):
            if kind == "images":
                files = given["image"].iloc[start : start + _BATCH]
                yield np.stack([self._predictor.load(bytes(each)) for each in files])
            elif kind == "text":
                key = "prompt" if self._predictor.task.generates else "text"
                texts = given.iloc[start : start + _BATCH, 0]
                yield [self._predictor.load({key: each}) for each in texts]
            else:
                yield given[start : start + _BATCH]

    def _rows(self, frame: Any) -> Iterator[Array]:
        """Yield a frame's rows through the file reader, so that both read every cell alike."""
        columns, frame = self._predictor.preprocessing["columns"], frame.convert_dtypes()
        has_numbers_as_text = any(
            not pd.api.types.is_numeric_dtype(frame[each["name"]]) and frame[each["name"]].count()
            for each in columns
            if not each.keys() & {"categories", "date_part"}
        )
        decimal = self._data["decimal"] if has_numbers_as_text else "."
        text = pd.DataFrame(
            {each["name"]: frame[each["name"]].astype("string") for each in columns}
        )
        table = text.to_parquet(index=False)
        data = Data(missing=self._data["missing"], decimal=decimal)
        batches = read_rows(lambda _: nullcontext(io.BytesIO(table)), "input", columns, data)
        for _, rows, _ in batches:
            yield rows
