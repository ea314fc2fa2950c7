"""Three text-to-text tasks of very different sizes, so that the seq2seq example needs no dataset."""

import calendar
import json
import os
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from random import Random

WORDS = [*calendar.month_name[1:], *calendar.day_name]
SHARDS = 8
TEST_SIZE = 51


def iso_date(random: Random) -> tuple[str, str]:
    day = date(1900, 1, 1) + timedelta(days=random.randrange(50_000))
    return f"{day:%B %d, %Y}", day.isoformat()


def reverse(random: Random) -> tuple[str, str]:
    words = random.sample(WORDS, random.randint(3, 5))
    return " ".join(words), " ".join(reversed(words))


def last_word(random: Random) -> tuple[str, str]:
    words = random.sample(WORDS, random.randint(3, 19))
    return " ".join(words), words[-1]


def write_toy_tasks(folder: Path) -> Path:
    """Write each task's shards, unless they are there. No source text comes twice, so no test pair is trained on."""
    if folder.exists():
        return folder
    draft = folder.with_suffix(f".{os.getpid()}")  # so that no rank and no later run finds only some of the tasks
    for make_pair, size in ((iso_date, 3200), (reverse, 1600), (last_word, 400)):
        random = Random(0)
        pairs: dict[str, str] = {}
        while len(pairs) < size + TEST_SIZE:
            pairs.update([make_pair(random)])
        lines = [json.dumps({"source": source, "target": target}) + "\n" for source, target in pairs.items()]
        for split, rows in (("train", lines[:size]), ("test", lines[size:])):
            shards = draft / make_pair.__name__ / split
            shards.mkdir(parents=True)
            for number in range(SHARDS):
                (shards / f"{number}.jsonl").write_text("".join(rows[number::SHARDS]))
    with suppress(OSError):  # another rank was first
        draft.rename(folder)
    return folder
