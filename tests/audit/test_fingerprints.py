import collections
import dataclasses
import itertools
import pathlib
import types

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_distpart.audit.idsets import Bitmap, Sketch, cross
from lightning_distpart.audit.observe.contents import count_samples
from lightning_distpart.data.fingerprint import field_fingerprints, fingerprint


@dataclasses.dataclass
class Pair:
    first: object
    second: object


Point = collections.namedtuple("Point", "x y")
MAKERS = [
    lambda n: torch.tensor([n, float("nan")]),
    lambda n: torch.tensor([n, 0]).bfloat16(),
    lambda n: torch.tensor([n, 0]).to(torch.float8_e4m3fn),
    lambda n: torch.tensor(n * 1j),
    lambda n: torch.tensor(n > 1),
    lambda n: torch.tensor([[0, n]]).to_sparse(),
    lambda n: torch.tensor([[n, 0.0]]).to_sparse_csr(),
    lambda n: torch.tensor([[n, 1], [2, 3]]).T,
    lambda n: torch.zeros(n, 0),
    lambda n: torch.full((1, 3), n)[:, 2],
    lambda n: torch.from_numpy(np.zeros((0, n), np.int64)),
    lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(3)]),
    lambda n: np.array(["a" * n]),
    lambda n: np.array([n, "a", None], dtype=object),
    lambda n: np.array([n], dtype="datetime64[D]"),
    lambda n: {"a": [Pair(Point(1, [n, 2]), b"")]},
    lambda n: {str(n), "b", "c"},
    lambda n: "é" * n,
    lambda n: pathlib.Path(str(n)),
    lambda n: Image.new("RGB", (2, 2), (n, 0, 0)),
    lambda n: types.SimpleNamespace(value=n),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_equal_values_and_no_others_have_equal_fingerprints():
    digests = [fingerprint(make(n)) for make in MAKERS for n in (1, 2)]
    assert digests == [fingerprint(make(n)) for make in MAKERS for n in (1, 2)]
    assert len(set(digests)) == len(digests)


def test_what_does_not_count():
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1})
    assert fingerprint(torch.tensor(float("nan"))) == fingerprint(-torch.tensor(float("nan")))
    looped = {"value": 1, "handle": object()}
    looped["self"] = looped
    assert list(field_fingerprints(looped)) == ["['value']"]


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ([torch.ones(3, 5), torch.ones(3)], 3),
        ([torch.ones(3, 5), {"name": ["a", "b", "c"]}], 3),
        ({"edges": torch.ones(90), "y": torch.ones(3)}, 3),
        (["a", "b", "c"], 3),
        ([{"x": torch.ones(2)}] * 3, 3),
        ([torch.ones(1), torch.ones(2), torch.ones(9)], 3),
    ],
)
def test_samples_are_counted_without_indices(batch, count):
    assert count_samples(batch, 4) == count


def test_a_bitmap_holds_what_a_set_does():
    indices, bitmap = np.random.default_rng(0).integers(2 * 10**7, size=5000), Bitmap(2 * 10**7)
    bitmap.add(indices)
    assert len(bitmap) == len(set(indices)) and all(index in bitmap for index in indices)
    assert sum(chunk.nbytes for chunk in bitmap.chunks()) == 2 * 10**7 // 8


@pytest.mark.parametrize("kind", [int, str])
def test_a_sketch_stays_small_and_still_sees_overlap(kind):
    sketches = [Sketch(2000) for _ in range(3)]
    for sketch, start in zip(sketches, (0, 40_000, 100_000), strict=True):
        for first in range(start, start + 50_000, 500):
            sketch.add([kind(number) for number in range(first, first + 500)])
        assert len(sketch.counts) <= 2000 and len(sketch) == pytest.approx(50_000, rel=0.1)
    scale = max(sketch.scale for sketch in sketches)
    excesses = [cross([s.at_scale(scale) for s in pair]).excess * scale for pair in itertools.combinations(sketches, 2)]
    assert excesses == [pytest.approx(10_000, rel=0.2), 0, 0]
