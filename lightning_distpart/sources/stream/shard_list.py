"""Knowing shards by what they are, on other machines and after a restart."""

import dataclasses
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning_distpart.runtime.fingerprint import field_fingerprints, fingerprint, leaves
from lightning_distpart.runtime.source import digest_of_text
from lightning_distpart.runtime.state import damaged, read_field

_DIGITS = 16


class ShardList(NamedTuple):
    """Two digests of each shard. Checkpoints store them, so the way they are made may never change."""

    names: list[str]
    """With its paths cut down to their last part, because the folder may differ between machines."""
    paths: list[str]
    """Of the shard as it is, which tells ``day1/part-0`` from ``day2/part-0``."""
    is_ambiguous: bool = False
    """Whether several have one digest only because they hold something that cannot be looked into."""

    def to_dict(self) -> dict[str, str]:
        return {"names": "".join(self.names), "paths": "".join(self.paths)}

    @classmethod
    def from_dict(cls, saved: object) -> "ShardList":
        names, paths = read_field(saved, "names", str), read_field(saved, "paths", str)
        if not names or len(names) != len(paths) or len(names) % _DIGITS:
            raise damaged("its list of shards is cut short")
        starts = range(0, len(names), _DIGITS)
        return cls([names[at : at + _DIGITS] for at in starts], [paths[at : at + _DIGITS] for at in starts])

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


class ShardChange(NamedTuple):
    """How the saved list of shards became the present one."""

    new_index: list[int | None]
    """For each saved shard, its index now, or None if it is gone."""
    num_shards: int

    @property
    def is_none(self) -> bool:
        return self.new_index == list(range(self.num_shards))

    def description(self) -> str:
        removed = self.new_index.count(None)
        added = self.num_shards - len(self.new_index) + removed
        if added or removed:
            return f"{added} of the {self.num_shards} shards are new, and {removed} of the saved ones are gone"
        return "the shards are listed in another order"


def list_shards(shards: Sequence[object]) -> tuple[ShardList, str]:
    """Return the list, and one digest of it that is equal on machines that keep the shards in other folders."""
    listed, folders = ShardList([], []), []
    for shard in shards:
        name, its_folders = _without_folders(shard)
        listed.names.append(fingerprint(name).hex())
        listed.paths.append(fingerprint([name, its_folders]).hex() if any(its_folders) else listed.names[-1])
        folders.append(its_folders)
    uses = Counter(listed.paths)
    repeated = (_without_folders(shard)[0] for shard, key in zip(shards, listed.paths, strict=True) if uses[key] > 1)
    listed = listed._replace(is_ambiguous=any(len(field_fingerprints(n)) < len(list(leaves(n))) for n in repeated))
    # Moving all the folders together keeps their alphabetical order.
    folder_numbers = {folder: number for number, folder in enumerate(sorted(set(folders)))}
    return listed, digest_of_text([listed.names, [folder_numbers[folder] for folder in folders]])


def _without_folders(shard: object) -> tuple[object, tuple[str, ...]]:
    folders = []

    def last_part(path: str) -> str:
        folder, _, name = path.replace("\\", "/").rstrip("/").rpartition("/")
        folders.append(folder)
        return name

    return _with_paths_changed(shard, last_part), tuple(folders)


def _with_paths_changed(value: Any, change: Callable[[str], str]) -> object:
    if isinstance(value, str | os.PathLike):
        return change(str(value))
    if isinstance(value, partial):
        value = [value.args, value.keywords, value.func]
    elif not hasattr(value, "__dict__") and isinstance(path := getattr(value, "path", None), str):
        return [change(path), value]  # such as a pyarrow fragment
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _with_paths_changed(value[key], change) for key in sorted(value, key=repr)}
    if isinstance(value, tuple | list):
        return [_with_paths_changed(part, change) for part in value]
    return value
