"""The rows of pandas, polars and pyarrow tables, whose own iteration gives columns or their names."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_distpart.data.foreign import is_from

Row = dict[Any, Any]
_ROWS_AT_ONCE = 1024  # as Python objects, a whole table would take many times its own memory
_ARROW_SCANS = ("Dataset", "Fragment", "Scanner")
_ARROW_TABLES = ("Table", "RecordBatch", "RecordBatchReader", "ParquetFile", "ParquetDataset", *_ARROW_SCANS)


def is_table(value: object) -> bool:
    """Whether this is a table of those libraries, or another's data frame, such as dask's."""
    is_frame = any(kind.__name__ in ("DataFrame", "LazyFrame") for kind in type(value).__mro__)
    return (is_frame and hasattr(type(value), "columns")) or is_from(value, "pyarrow", *_ARROW_TABLES)


def is_read_once(table: object) -> bool:
    return is_from(table, "pyarrow", "RecordBatchReader")


def rows_of(table: Any) -> Iterator[Row]:
    """Return the rows as dicts. Nothing is read before the first is asked for."""
    if is_from(table, "pandas"):
        return _pandas_rows(table)
    if is_from(table, "polars"):
        return _polars_rows(table)
    if is_from(table, "pyarrow"):
        return _arrow_rows(table)
    raise TypeError(
        f"{type(table)} is a table whose rows cannot be read here. Convert it to pandas, polars or pyarrow, or pass a "
        "function that yields its rows."
    )


def _pandas_rows(frame: Any) -> Iterator[Row]:
    _require_distinct(frame.columns)
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        yield from frame.iloc[start : start + _ROWS_AT_ONCE].to_dict("records")


def _polars_rows(frame: Any) -> Iterator[Row]:
    if is_from(frame, "polars", "LazyFrame"):
        frame = frame.collect()
    yield from frame.iter_rows(named=True)


def _arrow_rows(table: Any) -> Iterator[Row]:
    for batch in _arrow_batches(table):
        _require_distinct(batch.schema.names)
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def _arrow_batches(table: Any) -> Iterable[Any]:
    if is_from(table, "pyarrow", "ParquetFile"):
        return table.iter_batches()  # type: ignore[no-any-return]
    if is_from(table, "pyarrow", "ParquetDataset"):
        return [table.read()]
    if is_from(table, "pyarrow", *_ARROW_SCANS):
        return table.to_batches()  # type: ignore[no-any-return]
    return table if is_read_once(table) else [table]


def _require_distinct(columns: Iterable[Any]) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise ValueError(f"The table has several columns named {name!r}, and a row can hold only one. Rename them.")
