"""Generates groups of replies to learn from, and returns each as an example with the very tokens that were chosen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from anytune.data.sample import Sample
from anytune.models.chat_model import ChatModel
from anytune.models.lm.draws import Draws
from anytune.models.processing.batch import IGNORE, Example
from anytune.models.protocol import Reply
from anytune.options import Sampling

Seed = Sequence[int]
REPLIES_PER_BATCH = 64  # bounds the KV cache


class Rollout(NamedTuple):
    example: Example
    reply: Reply


@torch.no_grad()
def roll_out(
    model: ChatModel,
    prompts: Sequence[Sample],
    seeds: Sequence[Sequence[Seed]] | None,
    temperature: float,
    max_new_tokens: int,
    synced_ranks: bool,
) -> list[list[Rollout]]:
    """Each prompt gets a reply in text for each of its `seeds`, or with none, one greedy reply."""
    sampling = Sampling.model_validate({"max_new_tokens": max_new_tokens, "forbid": list(model.output_modalities)})
    examples, packs = model.read_prompts(prompts, sampling, synced_ranks)
    size, device, uniforms = len(seeds[0]) if seeds else 1, model.lm.device, None
    if seeds:
        numbers = [np.random.default_rng(seed).random(max_new_tokens) for group in seeds for seed in group]
        uniforms = torch.from_numpy(np.stack(numbers)).to(device)
    draws = Draws(uniforms, temperature, torch.tensor(model.reserved_ids, dtype=torch.long, device=device))

    repeated = [replace(example, group=index) for index, example in enumerate(examples) for _ in range(size)]
    groups: list[list[Rollout]] = [[] for _ in prompts]
    for batch, generated in model.generate_ids(repeated, packs, sampling, synced_ranks, draws=draws):
        for prompt, ids in zip(batch, generated, strict=True):
            assert prompt.group is not None
            targets = [IGNORE] * (len(prompt.ids) - 1) + ids
            example = replace(prompt, ids=prompt.ids + ids[:-1], targets=targets, origin=prompts[prompt.group].origin)
            groups[prompt.group].append(Rollout(example, model.generator.decode(ids)))
    return groups
