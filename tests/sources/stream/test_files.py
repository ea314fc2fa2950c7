"""Stream.from_files."""

import bz2
import gzip
import json
import pickle
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_distpart import Packed, PartitionedDataModule, PartitionedLoader, Rebalance, Stream, StreamError, preview
from lightning_distpart.sources.libraries.files import Files
from tests.audit.projects import AnyBatch
from tests.ranks import run_ranks
from tests.toys import fit, flat

RECORDS = [{"id": n, "text": f"é\u2028{n}", "tokens": [n + 1] * (n % 5 + 1)} for n in range(12)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def read(pattern, max_bad_samples=0, **options):
    source = Stream.from_files(pattern, **options)
    return flat(PartitionedLoader(source, mode="eval", batch_size=4, collate_fn=list, max_bad_samples=max_bad_samples))


def write(name, content=CLEAN):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


def write_parquet(name, records=RECORDS):
    pq.write_table(pa.Table.from_pylist(records), write(name), row_group_size=5)
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN),
        ("a.jsonl", b"\xef\xbb\xbf" + CLEAN),
        ("a.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("a.jsonl", CLEAN.replace(b"\n", b"\r")),
        ("a.jsonl", b"\n" + CLEAN.replace(b"\n", b" \n \t\n")),
        ("a.ndjson", CLEAN.rstrip()),
        ("A.JSONL.GZ", gzip.compress(CLEAN)),
        ("a [1].json.bz2", bz2.compress(CLEAN)),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(name, content):
    assert read(write(name, content)) == RECORDS


def test_text_parquet_columns_and_a_format():
    assert read(write("a.txt", b"\xef\xbb\xbf one \r\n\r\ntwo")) == [" one ", "two"]
    assert read(write_parquet("a.snappy.parquet")) == RECORDS == read(write("a.data"), format="jsonl")
    expected = [{"text": record["text"], "id": record["id"]} for record in RECORDS]
    assert read([write("b.jsonl"), Path("a.snappy.parquet")], columns=["text", "id"]) == expected * 2


def test_a_glob_a_folder_a_list_and_a_url_are_sorted():
    for name in ("data/b/0.txt", "data/a/1.txt", "data/a/0.txt", "data/_SUCCESS", "data/.cache/0.txt"):
        write(name, name.encode())
    expected = ["data/a/0.txt", "data/a/1.txt", "data/b/0.txt"]
    assert read("data") == read("data/[ab]/*.txt") == read(["data/b", "data/a/*", "data/b/0.txt"]) == expected
    assert read("data/**/*.txt") == expected and read("data/.cache/*") == ["data/.cache/0.txt"]
    fsspec.filesystem("memory").put("data", "/files", recursive=True)
    assert read("memory://files/") == read("memory://files/?/*.txt") == expected


@pytest.mark.parametrize(
    ("line", "fault"), [(b'{"id": ', "Expecting value"), (b'{"id": "\xe9"}', "not UTF-8"), (b"{}", "KeyError.'id'")]
)
def test_a_bad_line_is_named_and_counts_as_a_bad_sample(line, fault):
    write("a.jsonl", b'{"id": 0}\n\n' + line + b'\n{"id": 1}')
    with pytest.raises(StreamError, match=rf"Line 3 of \S*a.jsonl is bad \(.*{fault}"):
        read("a.jsonl", columns=["id"])
    assert read("a.jsonl", columns=["id"], max_bad_samples=1) == [{"id": 0}, {"id": 1}]
    packed = Packed(Stream.from_files("a.jsonl", columns=["id"], transform=lambda record: [1, 2]), 4)
    plan = preview(PartitionedDataModule(packed, batch_size=1, max_bad_samples=1), world_size=1)
    assert sorted(plan.samples(0)[0]) == [(0, 0), (0, 2)]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: read("none/*.jsonl"), r"No file matches 'none/\*.jsonl'"),
        (lambda: read([write("a.jsonl"), write("LICENSE.txt")]), "mix .jsonl and .txt"),
        (lambda: read(write("a.jsonl.zip")), "Unpack it"),
        (lambda: read("zip://*.jsonl::a.zip"), "chain of URLs"),
        (lambda: read(write_parquet("a.parquet.gz")), r"name it \*.parquet"),
        (lambda: read(write("a.csv")), "unknown extension '.csv'"),
        (lambda: read(write("a.jsonl"), format="csv"), "format must be one of"),
        (lambda: read(write("a.jsonl"), columns="id"), "must be a list"),
        (lambda: read(write("a.txt"), columns=["id"]), "has no columns"),
        (lambda: read(write_parquet("a.parquet"), columns=["txet"]), "has no column 'txet'"),
        (lambda: read(write("a.parquet")), "a.parquet cannot be read as Parquet"),
        (lambda: read(write("a.json", json.dumps(RECORDS).encode())), "one object on each line"),
        (lambda: read(write("a.txt", "one".encode("utf-16"))), "Save the file as UTF-8"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((FileNotFoundError, TypeError, ValueError, StreamError), match=message):
        action()


def test_parquet_has_a_length_and_a_resume_in_another_folder_skips_finished_row_groups(monkeypatch):
    def loader(folder):
        return PartitionedLoader(Stream.from_files(folder), batch_size=5, collate_fn=list)

    write_parquet("here/a.parquet", [{"id": n} for n in range(30)])
    shutil.copytree("here", "there")
    batches = iter(stopped := loader("here"))
    assert len(stopped) == 6 and [next(batches) for _ in range(4)]
    (resumed := loader("there")).load_state_dict(stopped.state_dict())
    expected, opened, rows = list(batches), [], Files._rows
    monkeypatch.setattr(Files, "_rows", lambda self, path, group: opened.append(group) or rows(self, path, group))
    assert list(resumed) == expected and set(opened) == {batch[0]["id"] // 5 for batch in expected}


def test_packing_parquet_does_not_count_its_rows_first():
    seen = []
    stream = Stream.from_files(write_parquet("a.parquet"), transform=lambda row: seen.append(row) or row["tokens"])
    loader = PartitionedLoader(Packed(stream, 8), batch_size=1, drop_last=False)
    assert sum(int((batch["input_ids"] > 0).sum()) for batch in loader) == 33 and len(seen) == 12


def test_a_pickle_preview_and_rebalance_see_decoded_samples():
    source = Stream.from_files(write("a.jsonl"), columns=["id"], transform=str)
    assert preview(source, world_size=1, batch_size=2).samples(0) == [{"id": 0}, {"id": 1}]
    assert b"Files" not in pickle.dumps(source)
    assert next(iter(PartitionedLoader(pickle.loads(pickle.dumps(source)), batch_size=1))) == ["{'id': 0}"]
    only_odd = Rebalance(lambda record: record["id"] % 2, {0: 0, 1: 1})
    drawn = flat(PartitionedLoader(Stream.from_files("a.jsonl", rebalance=only_odd), batch_size=1, collate_fn=list))
    assert drawn and all(record["id"] % 2 for record in drawn)


def test_ranks_with_workers_train_on_each_record_once():
    write_parquet("data/a.parquet", [{"id": n} for n in range(100, 113)])
    write("data/b.jsonl.gz", gzip.compress(CLEAN))

    def job(rank):
        data = PartitionedDataModule(
            Stream.from_files("data", columns=["id"]), batch_size=3, num_workers=2, drop_last=False
        )
        return flat(batch["id"].tolist() for batch in fit(data, AnyBatch()).batches)

    drawn = flat(run_ranks(2, job))
    assert set(drawn) == {*range(12), *range(100, 113)} and len(drawn) <= 26
