"""Knowing shards by what they are, on other machines and after a restart.

Ranks compare their lists of shards by one digest. A checkpoint keeps two digests of each shard, so that a resume can
tell which shards have been added, removed or moved.
"""

import dataclasses
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning_distpart.core.state import damaged, read_field
from lightning_distpart.data.fingerprint import digest_of_text, field_fingerprints, fingerprint, leaves

_DIGITS = 16
_ONE_DIGEST = re.compile("." * _DIGITS)


class ShardList(NamedTuple):
    """Two digests of each shard. Checkpoints store them, so the way they are made may never change."""

    names: list[str]
    """With its paths cut down to their last part, because the folder may differ between machines."""
    paths: list[str]
    """Of the shard as it is, which tells ``day1/part-0`` from ``day2/part-0``."""
    is_ambiguous: bool = False
    """Whether several have one digest only because they hold something that cannot be looked into."""
    digest: str = ""
    """Of the whole list. It is equal on machines that keep the shards in other folders."""

    def to_dict(self) -> dict[str, str]:
        return {"names": "".join(self.names), "paths": "".join(self.paths)}

    @classmethod
    def from_dict(cls, saved: object) -> "ShardList":
        names = read_field(saved, "names", str)
        paths = read_field(saved, "paths", str)
        if not names or len(names) != len(paths) or len(names) % _DIGITS:
            raise damaged("its list of shards is cut short")
        return cls(_ONE_DIGEST.findall(names), _ONE_DIGEST.findall(paths))

    def positions_in(self, current: "ShardList", *, same_folders: bool) -> list[int | None] | None:
        """Return each shard's index in another list, or None for one that is not there. If it is in doubt, None."""
        moved = not same_folders and set(self.paths).isdisjoint(current.paths)
        mine, theirs = (self.names, current.names) if moved else (self.paths, current.paths)
        if current.is_ambiguous or (
            moved and any(len(set(one.names)) < len(set(one.paths)) for one in (self, current))
        ):
            return None
        unmatched: dict[str, deque[int]] = defaultdict(deque)
        for index, key in enumerate(theirs):
            unmatched[key].append(index)
        return [unmatched[key].popleft() if unmatched[key] else None for key in mine]


def list_shards(shards: Sequence[object]) -> ShardList:
    found: list[list[str]] = [[] for _ in shards]
    bare = list(map(_without_folders, shards, found))
    folders = list(map(tuple, found))
    names = [fingerprint(shard).hex() for shard in bare]
    paths = [
        fingerprint([shard, its_folders]).hex() if any(its_folders) else name
        for shard, its_folders, name in zip(bare, folders, names, strict=True)
    ]
    uses = Counter(paths)
    repeated = (shard for shard, path in zip(bare, paths, strict=True) if uses[path] > 1)
    is_ambiguous = any(len(field_fingerprints(shard)) < len(list(leaves(shard))) for shard in repeated)
    # Moving all the folders together keeps their alphabetical order.
    numbers = {folder: number for number, folder in enumerate(sorted(set(folders)))}
    return ShardList(names, paths, is_ambiguous, digest_of_text([names, [numbers[folder] for folder in folders]]))


def _without_folders(value: Any, folders: list[str]) -> object:
    """Return the value with its paths cut down to their last parts, and add what is cut off to ``folders``."""
    if isinstance(value, str | os.PathLike):
        folder, _, name = str(value).replace("\\", "/").rstrip("/").rpartition("/")
        folders.append(folder)
        return name
    if isinstance(value, partial):
        value = [value.args, value.keywords, value.func]
    elif not hasattr(value, "__dict__") and isinstance(getattr(value, "path", None), str):
        return [_without_folders(value.path, folders), value]  # such as a pyarrow fragment
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _without_folders(value[key], folders) for key in sorted(value, key=repr)}
    if isinstance(value, tuple | list):
        return [_without_folders(part, folders) for part in value]
    return value
