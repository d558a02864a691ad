"""Lays examples out as the LM's input, padded or packed. All layouts that pass the probe give the same logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anytune.models.kernels.varlen_attention import gpu_indices, paths
from anytune.models.processing.batch import IGNORE, Example, groups_of, saved_by_sharing, shared_prompt


@dataclass(frozen=True)
class Capabilities:
    """The layouts that the probe found an LM to support."""

    pack_limit: int | None  # the longest packed row, or None if packed examples would attend to each other
    prefix_limit: int  # the longest row with a shared prefix under a 4D attention mask, or 0 if unsupported
    pads_left: bool  # left padding works, so prompts of different lengths can be generated from in one batch
    sample_limit: int  # the longest example under variable-length attention, or 0 if unsupported
    ends_at_head: bool  # the head's output is the logits, with no scaling or soft cap after it
    last_mlp: str | None  # the name of an MLP whose output matters only at positions whose logits are needed


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Tensor]
    slots: list[Tensor]  # for each example, the indices of its tokens in the flattened rows
    segments: tuple[int, ...] = ()  # for variable-length attention: the lengths of the shared prefix and each suffix
    varlen_indices: tuple[Tensor, ...] = ()  # the same, as a GPU's kernel takes it
    parents: tuple[int, ...] = ()  # if groups share their prompts, the segment that each segment continues
    borrowed: tuple[int, ...] = ()  # and for each example, how many of its first slots are those of an earlier one

    def without_borrowed_media(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Returns the examples with each media item in only one of them."""
        if not self.borrowed:
            return examples
        pairs = zip(examples, self.borrowed, strict=True)
        return [replace(one, media=tuple(span for span in one.media if span.start >= start)) for one, start in pairs]

    def inputs_on(self, device: torch.device) -> dict[str, Any]:
        inputs: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        if self.segments:
            inputs |= {"segments": self.segments, "varlen_indices": [part.to(device) for part in self.varlen_indices]}
            if self.parents:
                inputs["parents"] = self.parents
        return inputs


def cheapest(examples: Sequence[Example], capabilities: Capabilities, pad_id: int, dtype: torch.dtype) -> Layout:
    """Returns the supported layout that takes the least computation."""
    lengths = [len(example.ids) for example in examples]
    if sum(lengths) - saved_by_sharing(examples) > (capabilities.pack_limit or 0):
        return padded(examples, pad_id)
    prefix = common_prefix(examples)
    if max(lengths) <= capabilities.sample_limit:
        return packed_varlen(examples, prefix, dtype)
    row_length = packed_length(examples, prefix)
    if row_length < sum(lengths) and row_length <= capabilities.prefix_limit:
        return packed_behind_prefix(examples, prefix, dtype)
    if sum(lengths) > (capabilities.pack_limit or 0):
        return padded(examples, pad_id)
    return packed(examples)


def packed_length(examples: Sequence[Example], prefix: int) -> int:
    """Returns the length of a row in which the prefix, and the prompt of each group, appear once."""
    saved = sum(max(shared_prompt(group) - prefix, 0) * (len(group) - 1) for group in groups_of(examples))
    return sum(len(example.ids) for example in examples) - prefix * (len(examples) - 1) - saved


def padded(examples: Sequence[Example], pad_id: int, left: bool = False) -> Layout:
    """Gives each example a row, padded to the longest."""
    width = max(len(example.ids) for example in examples)
    ids = torch.full((len(examples), width), pad_id)
    mask = torch.zeros_like(ids)
    slots = []
    for row, example in enumerate(examples):
        columns = torch.arange(len(example.ids)) + (width - len(example.ids) if left else 0)
        ids[row, columns] = torch.tensor(example.ids)
        mask[row, columns] = 1
        slots.append(row * width + columns)
    return Layout({"input_ids": ids, "attention_mask": mask}, slots)


def packed(examples: Sequence[Example]) -> Layout:
    """Packs into one row. Given no mask and no cache, transformers separates examples where position_ids restart."""
    lengths = [len(example.ids) for example in examples]
    ids = torch.tensor([[token for example in examples for token in example.ids]])
    position_ids = torch.cat([torch.arange(length) for length in lengths])[None]
    return Layout({"input_ids": ids, "position_ids": position_ids}, list(torch.arange(sum(lengths)).split(lengths)))


def packed_varlen(examples: Sequence[Example], prefix: int, dtype: torch.dtype) -> Layout:
    """Packs into one row for variable-length attention.

    A shared prefix, such as a system prompt, appears once. So does the prompt of each group, after that prefix.
    """
    ids, positions, segments, parents = examples[0].ids[:prefix], [torch.arange(prefix)], [prefix], [0]

    def add_segment(example: Example, start: int, stop: int, parent: int) -> Tensor:
        """Returns its slots."""
        ids.extend(example.ids[start:stop])
        positions.append(torch.arange(start, stop))
        segments.append(stop - start)
        parents.append(parent)
        return torch.arange(len(ids) - segments[-1], len(ids))

    slots, borrowed = [], []
    for group in groups_of(examples):
        shared, shared_slots, parent = max(shared_prompt(group), prefix), [torch.arange(prefix)], 0
        if shared > prefix:
            shared_slots.append(add_segment(group[0], prefix, shared, 0))
            parent = len(segments) - 1
        slots += [torch.cat([*shared_slots, add_segment(one, shared, len(one.ids), parent)]) for one in group]
        borrowed += [0] + [shared] * (len(group) - 1)

    inputs = unmasked_inputs(torch.tensor([ids]), torch.cat(positions)[None], dtype)
    if not any(parents):
        return Layout(inputs, slots, tuple(segments), gpu_indices(tuple(segments)))
    tree = tuple(segments), tuple(parents)
    return Layout(inputs, slots, tree[0], gpu_indices(*tree), tree[1], tuple(borrowed))


def unmasked_inputs(ids: Tensor, position_ids: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the LM's inputs for attention that does its own masking. Given a 4D mask, transformers builds none."""
    dummy_mask = torch.zeros(1, 1, 1, 1, dtype=dtype, device=ids.device)
    return {"input_ids": ids, "position_ids": position_ids, "attention_mask": dummy_mask}


def packed_behind_prefix(examples: Sequence[Example], prefix: int, dtype: torch.dtype) -> Layout:
    """Packs as `packed_varlen` does, with a 4D attention mask in place of variable-length attention."""
    row = packed_varlen(examples, prefix, dtype)
    visible = torch.zeros(sum(row.segments), sum(row.segments), dtype=torch.bool)
    for path in paths(row.segments, row.parents):
        for part in path:
            visible[path[-1], part] = True
    visible = visible.tril()
    # Eager attention adds the mask to its scores, so a boolean one would be wrong without an error.
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    return Layout(row.inputs | {"attention_mask": mask[None, None]}, row.slots, borrowed=row.borrowed)


def common_prefix(examples: Sequence[Example]) -> int:
    """Returns the length of the examples' shared prefix, which stops before any media or label."""
    limit = min((example.media[0].start for example in examples if example.media), default=None)
    rows = [zip(example.ids[:limit], example.targets, strict=False) for example in examples]
    length = 0
    for column in zip(*rows, strict=False):
        if set(column) != {(examples[0].ids[length], IGNORE)}:
            break
        length += 1
    return length
