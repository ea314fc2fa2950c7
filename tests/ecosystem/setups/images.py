"""MONAI, TorchIO and Albumentations."""

from functools import partial

import albumentations as A
import monai
import numpy as np
import torch
import torchio as tio
from monai import transforms as T
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from tests.ecosystem.runs import SetUp

SIZE = 32


def picture(number, *shape):
    return np.random.default_rng(number).random(shape, dtype=np.float32)


def records():
    return [{"id": number, "image": picture(number, 1, 8, 8)} for number in range(SIZE)]


def augmentation():
    monai.utils.set_determinism(seed=0)
    return T.Compose([T.ScaleIntensityd("image"), T.RandFlipd("image", 0.5), T.RandGaussianNoised("image", prob=1)])


def monai_loader(rank, kind=monai.data.DataLoader, **options):
    return kind(monai.data.Dataset(records(), augmentation()), batch_size=4, shuffle=True, **options)


def monai_partitioned(rank):
    part = monai.data.partition_dataset(records(), num_partitions=2, shuffle=True, even_divisible=True)[rank]
    dataset = monai.data.CacheDataset(part, augmentation(), progress=False)
    return monai.data.DataLoader(dataset, batch_size=4, shuffle=True)


def monai_sampler(rank):
    dataset = monai.data.CacheDataset(records(), augmentation(), progress=False)
    return monai.data.DataLoader(dataset, batch_size=4, sampler=monai.data.DistributedSampler(dataset, shuffle=True))


def subjects():
    images = [tio.ScalarImage(tensor=torch.from_numpy(picture(number, 1, 6, 6, 6))) for number in range(16)]
    listed = [tio.Subject(image=image, id=number) for number, image in enumerate(images)]
    return tio.SubjectsDataset(listed, transform=tio.Compose([tio.RandomFlip(), tio.RandomNoise()]))


def patch_queue(rank):
    dataset = subjects()
    queue = tio.Queue(
        dataset,
        max_length=8,
        samples_per_volume=2,
        sampler=tio.UniformSampler(4),
        subject_sampler=DistributedSampler(dataset, shuffle=True),
        shuffle_subjects=False,
    )
    return tio.SubjectsLoader(queue, batch_size=4)


def voxels(batch):
    return batch["image"][tio.DATA]


class Pictures(Dataset):
    def __init__(self, seed):
        self.transform = A.Compose([A.RandomCrop(6, 6), A.HorizontalFlip(), A.GaussNoise(p=1)], seed=seed)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"id": index, "image": self.transform(image=picture(index, 8, 8, 3))["image"]}


SETUPS = [
    SetUp("monai", "`DataLoader`, random transforms", monai_loader),
    SetUp("monai", "`DataLoader`, random transforms, 2 workers", partial(monai_loader, num_workers=2)),
    SetUp("monai", "`ThreadDataLoader`", partial(monai_loader, kind=monai.data.ThreadDataLoader)),
    SetUp("monai", "`CacheDataset`, `DistributedSampler`", monai_sampler),
    SetUp("monai", "`partition_dataset`", monai_partitioned, use_distributed_sampler=False),
    SetUp(
        "torchio",
        "`SubjectsLoader`, random transforms",
        lambda rank: tio.SubjectsLoader(subjects(), batch_size=2, shuffle=True),
        contents=voxels,
    ),
    SetUp(
        "torchio",
        "`Queue` with a `subject_sampler`",
        patch_queue,
        contents=voxels,
        use_distributed_sampler=False,
        draws=True,
    ),
    SetUp("albumentations", "`Compose(seed=137)`", lambda rank: DataLoader(Pictures(137), 4, shuffle=True)),
    SetUp(
        "albumentations",
        "`Compose` with no seed, 2 workers",
        lambda rank: DataLoader(Pictures(None), 4, shuffle=True, num_workers=2),
        repeatable=False,
    ),
]
