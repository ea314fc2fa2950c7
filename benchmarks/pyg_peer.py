"""Times pyg-lib's sampler in an interpreter that has it. It answers each line with the seconds for a batch."""

import sys
import time
import warnings

import numpy as np
import pyg_lib
import torch


def main(folder: str) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    indptr, indices, features, batches = (
        torch.from_numpy(np.load(f"{folder}/{name}.npy", mmap_mode="r"))
        for name in ("indptr", "indices", "features", "seeds")
    )
    indices = indices.long()  # as PyTorch Geometric holds them
    for request in sys.stdin:
        start = time.perf_counter()
        for seeds in batches:
            found = pyg_lib.sampler.neighbor_sample(indptr, indices, seeds, [25, 10], csc=True, return_edge_id=False)
            if request.strip() == "with features":
                features.index_select(0, found[2])
        print((time.perf_counter() - start) / len(batches), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
