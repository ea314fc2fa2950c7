"""Finding and reading the files of `Stream.from_files`.

A shard is a file of lines, or one row group of a Parquet file. Reading yields lines undecoded, and `decoded` runs with
the user's transform. So a reader can pass over lines cheaply, and a bad one counts under ``max_bad_samples``.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from lightning_distpart.data import Sample
from lightning_distpart.errors import StreamError

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet", ".txt": "text"}
Pattern = str | os.PathLike[str]
Shard = str | tuple[str, int]
Record = dict[str, Any]
"""Its path is under "__url__", which a fingerprint leaves out, since the folder may differ between machines."""


def find_files(patterns: Iterable[Pattern]) -> list[str]:
    found: set[str] = set()
    for pattern in map(os.fsdecode, patterns):
        if "::" in pattern:
            raise ValueError(f"{pattern!r} is a chain of URLs. Give a single one, or use Stream.from_shards.")
        system, path = fsspec.core.url_to_fs(pattern)
        files = [path]
        if not system.isfile(path):
            files = system.find(path) if system.isdir(path) else list(filter(system.isfile, system.glob(path)))
            # Without what tools leave beside the data, such as .ipynb_checkpoints and _SUCCESS, unless it is named.
            files = [one for one in files if all(one.count(mark) <= path.count(mark) for mark in ("/.", "/_"))]
        if not files:
            raise FileNotFoundError(f"No file matches {pattern!r}. A relative path starts at {os.getcwd()}.")
        found.update(files if isinstance(system, LocalFileSystem) else map(system.unstrip_protocol, files))
    return sorted(found)


@dataclass
class Files:
    """The ``read`` function of a stream of files."""

    format: str | None
    columns: list[str] | None
    decodes: bool
    """Whether reading decodes the records at once, as ``rebalance`` needs."""

    def shards_and_sizes(self, paths: list[str]) -> tuple[list[Shard], list[int] | None]:
        """The sizes are known if all the files are Parquet."""
        extensions = set(map(_extension, paths))
        if self.format is None and len(extensions) > 1 and extensions & {".txt", ".json"}:
            raise ValueError(
                f"The files mix {' and '.join(sorted(extensions))}, so some may not be data, such as a licence. Give a "
                "pattern for one kind, such as 'folder/*.jsonl'."
            )
        shards: list[Shard] = []
        sizes = []
        for path in paths:
            if (kind := self._format_of(path)) == "text" and self.columns:
                raise ValueError(f"{path} is plain text, which has no columns. Leave columns out.")
            if kind != "parquet":
                shards.append(path)
                continue
            with _parquet(path) as table:
                names = table.schema_arrow.names
                footer = table.metadata
            if missing := set(self.columns or ()) - set(names):
                raise ValueError(f"{path} has no column {min(missing)!r}. It has {names}.")
            shards += [(path, group) for group in range(footer.num_row_groups)]
            sizes += [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        return shards, sizes if len(sizes) == len(shards) else None

    def __call__(self, shard: Shard) -> Iterator[Any]:
        records = self._lines(shard) if isinstance(shard, str) else self._rows(*shard)
        return map(self.decoded, records) if self.decodes else records

    def decoded(self, record: Record) -> Sample:
        if "row" in record:
            return record["row"]
        line = record["line"]
        try:
            if "\0" in line or not (line.isascii() or line.encode(errors="ignore").decode() == line):
                raise ValueError("it is not UTF-8. Save the file as UTF-8")
            if record["format"] == "text":
                return line
            value = json.loads(line)
            if not isinstance(value, dict) and (self.columns or ".json." in f"{record['__url__'].lower()}."):
                raise ValueError("it is not a JSON object. Write one object on each line")
            return value if self.columns is None else {name: value[name] for name in self.columns}
        except (ValueError, KeyError) as error:
            raise StreamError(
                f"Line {record['number']} of {record['__url__']} is bad ({error!r}): {line!r:.60}"
            ) from None

    def _lines(self, path: str) -> Iterator[Record]:
        kind = self._format_of(path)
        # A byte that is not UTF-8 is let through, so that it spoils its own line alone.
        with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield {"__url__": path, "format": kind, "number": number, "line": line.removesuffix("\n")}

    def _rows(self, path: str, group: int) -> Iterator[Record]:
        with _parquet(path) as table:
            # Without threads, which a forked worker would lack.
            batches = table.iter_batches(256, [group], self.columns, use_threads=False)
            yield from ({"row": row} for batch in batches for row in batch.to_pylist())

    def _format_of(self, path: str) -> str:
        extension = _extension(path)
        if infer_compression(path) == "zip":
            raise ValueError(f"{path} is an archive, which may hold several files. Unpack it.")
        if not (self.format or extension in FORMATS):
            raise ValueError(
                f"{path} has the unknown extension {extension!r}. Known are {', '.join(FORMATS)}, also when they are "
                "compressed. Pass format='jsonl', 'parquet' or 'text', or a pattern that leaves the file out."
            )
        return self.format or FORMATS[extension]


@dataclass
class Decoding:
    """The transform of a stream of files: it decodes a record, and passes it to the user's, if there is one."""

    files: Files
    transform: Callable[[Sample], Sample] | None = None

    def __call__(self, record: Record) -> Sample:
        sample = self.files.decoded(record)
        return sample if self.transform is None else self.transform(sample)


def _extension(path: str) -> str:
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if infer_compression(path) else name).suffix


@contextmanager
def _parquet(path: str) -> Iterator[Any]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ImportError("Reading Parquet needs pyarrow, which the 'parquet' extra installs.") from None
    with fsspec.open(path, compression="infer") as file:
        try:
            table = ParquetFile(file, pre_buffer=False)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{path} cannot be read as Parquet: {error}. If only its data is compressed, name it *.parquet."
            ) from None
        yield table
