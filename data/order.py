"""Which samples make up each update. It depends on the seed and the epoch, never on the number of ranks."""

from collections.abc import Iterator
from itertools import count

import numpy as np


def shuffled(size: int, seed: int, epoch: int) -> list[int]:
    # NumPy keeps RandomState's stream the same in every version, which it does not promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(size).tolist()


def updates_per_epoch(size: int, batch_size: int) -> int:
    return -(-size // batch_size)


def updates(size: int, batch_size: int, seed: int, done: int = 0) -> Iterator[list[int]]:
    """The sample indices of each update after the first `done`. An epoch's last update takes what is left."""
    first_epoch, skipped = divmod(done, updates_per_epoch(size, batch_size))
    for epoch in count(first_epoch):
        order = shuffled(size, seed, epoch)
        for start in range(skipped * batch_size if epoch == first_epoch else 0, size, batch_size):
            yield order[start : start + batch_size]
