"""The seeding of real Albumentations and MONAI transforms."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from lightning_distpart import PartitionedLoader, Stream
from tests.toys import flat

A = pytest.importorskip("albumentations")
monai = pytest.importorskip("monai")
datasets = pytest.importorskip("datasets")
T = monai.transforms
IMAGE = np.arange(64, dtype=np.float32).reshape(8, 8) / 64
VOLUMES = [IMAGE[None]] * 8
RECORDS = [{"image": IMAGE[None]}] * 8


class Views(Dataset):
    """One view of the same image from each pipeline."""

    def __init__(self, *pipelines):
        self.pipelines = pipelines

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [view(pipeline) for pipeline in self.pipelines]


def view(pipeline, _=None):
    if isinstance(pipeline, A.Compose):
        return pipeline(image=IMAGE[..., None])["image"].reshape(1, 8, 8)
    return pipeline(IMAGE[None])


def collate(samples):
    samples = [sample["image"] if isinstance(sample, dict) else sample for sample in samples]
    return [np.asarray(sample).reshape(-1, 64).tolist() for sample in samples]


def loader_of(source, **options):
    return PartitionedLoader(source, **{"batch_size": 2, "collate_fn": collate} | options)


def epochs_of(source, **options):
    loader = loader_of(source, **options)
    return [flat(loader), flat(loader)]


def albumentations(seed=None):
    either = A.OneOf([A.Rotate(p=1), A.Affine(rotate=(-30, 30), p=1)], p=1)
    return A.Compose([A.HorizontalFlip(), either, A.GaussNoise(p=1)], seed=seed)


def rotation():
    return T.Compose([T.RandRotate(range_x=1, prob=1)])


def keyed():
    return T.Compose([T.ScaleIntensityd("image"), T.RandFlipd("image", 0.5), T.RandGaussianNoised("image", prob=1)])


def hugging_face():
    pipeline, dataset = albumentations(), datasets.Dataset.from_dict({"id": range(8)})
    return dataset.with_transform(lambda rows: {"image": [view(pipeline) for _ in rows["id"]]})


SOURCES = {
    "Albumentations": lambda: Views(albumentations(137), albumentations()),
    "Albumentations in a Stream": lambda: Stream(range(8), transform=partial(view, albumentations())),
    "Albumentations in datasets": hugging_face,
    "bare MONAI transforms": lambda: Views(T.RandGaussianNoise(prob=1), T.RandGaussianNoise(prob=1)),
    "Dataset": lambda: monai.data.Dataset(RECORDS, keyed()),
    "CacheDataset": lambda: monai.data.CacheDataset(RECORDS, keyed(), progress=False),
    "SmartCacheDataset": lambda: monai.data.SmartCacheDataset(RECORDS * 2, keyed(), cache_num=8, progress=False),
    "ConcatDataset": lambda: ConcatDataset([monai.data.Dataset(RECORDS[:2], keyed()) for _ in range(4)]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_views_are_fresh_and_the_same_with_workers_and_after_a_resume(name):
    make = SOURCES[name]
    epochs = epochs_of(make())
    views = flat(flat(epochs))
    assert len(set(map(tuple, views))) == len(views) >= 16
    assert epochs_of(make(), num_workers=2) == epochs
    stopped, resumed = loader_of(make()), loader_of(make())
    stopped.set_epoch(1)
    head = flat(islice(stopped, 1))
    resumed.load_state_dict(stopped.state_dict())
    assert head + flat(resumed) == epochs[1]


def test_spawned_workers_and_other_ranks_give_the_same_views():
    def make():
        return Views(albumentations(), rotation(), T.RandGaussianNoise(prob=1), T.RandGaussianNoise(prob=1))

    epochs = epochs_of(make())
    assert epochs_of(make(), num_workers=1, persistent_workers=True, multiprocessing_context="spawn") == epochs
    assert epochs_of(make(), batch_size=1, rank=1, world_size=2) == [epoch[1::2] for epoch in epochs]


def test_the_members_of_a_pipeline_draw_apart():
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=137)
    views = flat(flat(epochs_of(ConcatDataset([Views(flips)] * 4))))
    assert len(set(map(tuple, views))) == 4


def image_dataset():
    np.save("image.npy", IMAGE)
    image, mask = (T.Compose([T.EnsureChannelFirst(channel_dim="no_channel"), rotation()]) for _ in range(2))
    return monai.data.ImageDataset(["image.npy"] * 8, ["image.npy"] * 8, transform=image, seg_transform=mask)


TIED = {
    "ArrayDataset": lambda: monai.data.ArrayDataset(VOLUMES, rotation(), VOLUMES, rotation()),
    "ImageDataset": image_dataset,
    "ZipDataset": lambda: monai.data.ZipDataset(
        [monai.data.Dataset(VOLUMES, rotation().set_random_state(seed=3)) for _ in range(2)]
    ),
    "Albumentations": lambda: Views(
        A.Compose([A.GaussNoise(std_range=(0, 0), p=1), A.Rotate(p=1)], seed=3), A.Compose([A.Rotate(p=1)], seed=3)
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_an_image_and_its_mask_stay_in_step(name):
    epochs = epochs_of(TIED[name]())
    images, masks = torch.tensor(flat(epochs)).unbind(1)
    assert images.equal(masks) and len(images.unique(dim=0)) == 16
    assert epochs_of(TIED[name](), num_workers=2) == epochs


def test_a_smart_cache_shuffles_as_it_would_have():
    used, unused = SOURCES["SmartCacheDataset"](), SOURCES["SmartCacheDataset"]()
    epochs_of(used)
    assert used.R.permutation(16).tolist() == unused.R.permutation(16).tolist()


class InLargeDict(Views):
    def __init__(self):
        self.settings = {**dict.fromkeys(range(100), 0), "augment": albumentations(137)}

    def __getitem__(self, index):
        return view(self.settings["augment"])


class InClass(Views):
    pipeline = albumentations(137)

    def __getitem__(self, index):
        return view(self.pipeline)


PIPELINE = albumentations(137)


class ThroughHelper(Views):
    def augmented(self):
        return view(PIPELINE)

    def __getitem__(self, index):
        return self.augmented()


class Iterated(IterableDataset):
    def __init__(self, seed=None):
        self.pipeline = albumentations(seed)

    def __iter__(self):
        return (view(self.pipeline) for _ in range(8))


@pytest.mark.parametrize("make", [InLargeDict, InClass, ThroughHelper, Iterated, partial(Iterated, 137)])
def test_a_pipeline_is_found_wherever_it_is_kept(make):
    epochs = epochs_of(make(), num_workers=2)
    assert len(set(map(tuple, flat(flat(epochs))))) == 16 and epochs_of(make()) == epochs
