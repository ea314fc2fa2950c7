"""What the benchmarks report. No test depends on a time."""

import importlib

from benchmarks import page
from benchmarks.__main__ import TOPICS
from benchmarks.measure import Peer, compared, race


def test_every_topic_imports_without_its_peers():
    assert all(callable(importlib.import_module(f"benchmarks.{topic}").rows) for topic in TOPICS)


def test_a_peer_that_cannot_run_is_shown_so():
    def failing():
        raise RuntimeError("too many")

    peers = Peer("a", failing, package="no_such_package"), Peer("b", failing, gigabytes=10**6), Peer("c", failing)
    rows = race("case", list, *peers)
    assert [row.theirs for row in rows] == ["not installed", "not run: needs about 1000000 GB", "fails: too many"]
    assert not any(row.result for row in rows)


def test_the_page_keeps_its_text_and_a_missed_floor_is_only_printed(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"before\n{page.BEGIN}stale\n{page.END}after\n")
    rows = compared("case", "peer", 0.002, 0.03, floor=10), compared("case", "peer", 2, 3, floor=10)
    page.write("Measured.", {"topic": [rows]}, path)
    text = path.read_text()
    assert "| case | peer | 2 ms / 30 ms | 15x | 2 s / 3 s | 1.5x |" in text
    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert "| 15x | 2 s / 3 s | 1.5x (misses 10x) |" in page.section("topic", [rows], with_floors=True)
