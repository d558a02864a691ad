"""Which samples make up each update. It depends on the seed and the epoch, never on the number of ranks."""

from collections.abc import Iterator
from itertools import count

import numpy as np


def shuffled(size: int, seed: int, epoch: int) -> list[int]:
    # NumPy keeps RandomState's stream the same in every version, which it does not promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(size).tolist()


def updates(size: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """The sample indices of each update, epoch after epoch. An epoch's last update takes what is left."""
    for epoch in count():
        order = shuffled(size, seed, epoch)
        for start in range(0, size, batch_size):
            yield order[start : start + batch_size]
