"""Stand-ins that seed themselves as MONAI 1.6 and Albumentations 2.0 do, under those libraries' module names."""

import random

import numpy as np


class Randomizable:
    __module__ = "monai.transforms.transform"
    R = np.random.RandomState()  # shared until a transform is seeded

    def set_random_state(self, seed=None, state=None):
        self.R = state if seed is None and state is not None else np.random.RandomState(seed)
        return self


class RandDraw(Randomizable):
    def __call__(self, draws):
        return [*draws, self.R.rand()]


class RandNoise(RandDraw):
    pass


class MonaiCompose(Randomizable):
    def __init__(self, transforms, seed=None):
        self.transforms = tuple(transforms)
        self.set_random_state(seed)

    def set_random_state(self, seed=None, state=None):
        super().set_random_state(seed, state)
        for transform in self.transforms:
            if isinstance(transform, Randomizable):
                transform.set_random_state(seed=int(self.R.randint(2**32, dtype="uint32")))
        return self

    def __call__(self, draws):
        for transform in self.transforms:
            draws = transform(draws)
        return draws


class ArrayDataset(Randomizable):
    """Gives both transforms one seed from its own generator, in each read."""

    def __init__(self, size, image, mask):
        self.size, self.image, self.mask = size, image, mask
        self.set_random_state()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        seed = int(self.R.randint(2**32, dtype="uint32"))
        return np.array(self.mask.set_random_state(seed)(self.image.set_random_state(seed)([index])))


class BasicTransform:
    __module__ = "albumentations.core.transforms_interface"

    def set_random_state(self, random_generator, py_random):
        self.random_generator, self.py_random = random_generator, py_random

    def set_random_seed(self, seed):
        self.random_generator, self.py_random = np.random.default_rng(seed), random.Random(seed)


class Draw(BasicTransform):
    def __init__(self):
        self.set_random_seed(None)

    def __call__(self, draws):
        return [*draws, self.random_generator.random() + self.py_random.random()]


class Noise(Draw):
    pass


class BaseCompose:
    __module__ = "albumentations.core.composition"

    def set_random_state(self, random_generator, py_random):
        self.random_generator, self.py_random = random_generator, py_random
        for transform in self.transforms:
            if isinstance(transform, BasicTransform | BaseCompose):
                transform.set_random_state(random_generator, py_random)

    def set_random_seed(self, seed):
        self.random_generator, self.py_random = np.random.default_rng(seed), random.Random(seed)
        for transform in self.transforms:
            if isinstance(transform, BasicTransform | BaseCompose):
                transform.set_random_seed(seed)  # the same for all


class AlbumentationsCompose(BaseCompose):
    def __init__(self, transforms, seed=None):
        self.transforms = transforms
        self.set_random_seed(seed)

    __call__ = MonaiCompose.__call__
