"""The fingerprint of a stream's raw sample, without what a library adds to it. Readers and resumes compare these."""

from lightning_distpart.data import Sample
from lightning_distpart.data.fingerprint import blake_digest, fingerprint
from lightning_distpart.sources.windows import Group

_PLAIN = (int, str)
# WebDataset notes where a sample was read from, which may differ between machines.
_PLACE_FIELDS = ("__url__", "__local_path__")


def sample_digest(sample: Sample) -> str:
    """Checkpoints store it, so it may never change."""
    if type(sample) is Group:
        return sample.digest
    if type(sample) is dict:
        if "__url__" in sample:
            sample = {key: value for key, value in sample.items() if key not in _PLACE_FIELDS}
        # For the raw samples that most streams have, a digest of their text is several times as quick.
        if all(type(key) is str and type(value) in _PLAIN for key, value in sample.items()):
            return blake_digest(sorted(sample.items()))
    return blake_digest(sample) if type(sample) in _PLAIN else fingerprint(sample).hex()
