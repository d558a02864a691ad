"""Generates an objective's replies on every rank, in batches that bound the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from anytune.agent.distributed.collectives import Ranks
from anytune.data.sample import Message, Sample
from anytune.models.chat_model import ChatModel
from anytune.models.rollouts import REPLIES_PER_BATCH, Rollout, Seed, roll_out

_DUMMY = Sample("a dummy", (Message("user", ("?",)),))


@dataclass(frozen=True)
class ReplySource:
    model: ChatModel
    ranks: Ranks
    synced_ranks: bool  # the weights are partitioned, so all ranks must call the model together
    max_new_tokens: int

    def replies(
        self, prompts: Sequence[Sample], seeds: Sequence[Sequence[Seed]] | None = None, temperature: float = 1.0
    ) -> list[list[Rollout]]:
        """Does what `roll_out` does, for this rank's prompts. Every rank must call it, and all raise together."""
        counts = self.ranks.all_gather([len(prompts), len(seeds[0]) if seeds else 1]).amax(dim=0).long().tolist()
        most_prompts, group_size = counts
        padding = most_prompts - len(prompts) if self.synced_ranks else 0
        padded = [*prompts, *[_DUMMY] * padding]
        padded_seeds = None if seeds is None else [*seeds, *[[(0,)] * group_size] * padding]

        groups: list[list[Rollout]] = []
        size = max(1, REPLIES_PER_BATCH // group_size)
        for start in range(0, most_prompts, size):
            batch, batch_seeds = padded[start : start + size], padded_seeds and padded_seeds[start : start + size]
            settings = temperature, self.max_new_tokens, self.synced_ranks
            groups += self.ranks.run_together(
                partial(roll_out, self.model, batch, batch_seeds, *settings) if batch else list
            )
        return groups[: len(prompts)]
