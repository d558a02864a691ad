"""Deals out an update's rows so that the ranks have about equal work, as all of them wait for the slowest."""

from collections.abc import Sequence

from anytune.data.sample import Sample
from anytune.data.sources import Entry
from anytune.options import TrainOptions

_GROUP_SIZE = 8  # a rank reads all rows of its group, and a larger group would gain little
_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4  # what a chat template adds
_TOKENS_PER_ITEM = 256


def estimate_tokens(entry: Entry, options: TrainOptions) -> int:
    """It uses no tokenizer, file or cache, so it is cheap, and the same on every machine."""
    if not isinstance(entry, Sample):
        return 0
    texts = [part for message in entry.messages + entry.rejected for part in message.parts if isinstance(part, str)]
    tokens = sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_PER_TOKEN
    tokens += _TOKENS_PER_MESSAGE * len(entry.messages)
    tokens += sum(options.tokens.get(item.modality, _TOKENS_PER_ITEM) for item in entry.media)
    return min(tokens, options.max_length or tokens)


def group_of(dp_rank: int, dp_size: int) -> range:
    """Returns the ranks that share out their rows with this one."""
    groups = -(-dp_size // _GROUP_SIZE)
    return range(dp_rank % groups, dp_size, groups)


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Returns each rank's indices. Each row, from the costliest, goes to the rank with the least work so far.

    A rank gets as many rows as if they were dealt in turn. One more could cost all ranks another micro-batch.
    """
    in_turn = [list(range(rank, len(costs), ranks)) for rank in range(ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        with_room = [rank for rank in range(ranks) if len(shares[rank]) < len(in_turn[rank])]
        rank = min(with_room, key=lambda rank: (loads[rank], len(in_turn[rank])))
        shares[rank].append(index)
        loads[rank] += costs[index]
    if max(sum(costs[index] for index in share) for share in in_turn) <= max(loads):
        return in_turn
    return [sorted(share) for share in shares]
