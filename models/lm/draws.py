"""Sampling in which each reply has random numbers of its own, the same on any device and in any batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Draws:
    uniforms: Tensor | None  # replies x tokens, between 0 and 1, or None to take the likeliest token
    temperature: float
    forbidden: Tensor  # token ids

    def of_rows(self, rows: slice) -> "Draws":
        return self if self.uniforms is None else replace(self, uniforms=self.uniforms[rows])

    def choose(self, scores: Tensor, rows: Sequence[int], step: int) -> Tensor:
        """Returns token number `step` of each of these replies, by inverting its cumulative distribution."""
        if len(self.forbidden):
            scores = scores.index_fill(1, self.forbidden, -torch.inf)
        if self.uniforms is None:
            return scores.argmax(dim=1)
        cumulative = (scores / self.temperature).softmax(dim=1).cumsum(dim=1, dtype=torch.float64)
        targets = self.uniforms[list(rows), step, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp(max=scores.shape[1] - 1)

    def as_processor(self, start: int, replies: int) -> "_OnlyDrawn":
        """For greedy `generate`, whose replies begin at column `start`. Any rows after the `replies` are dummies."""
        return _OnlyDrawn(self, start, replies)


@dataclass(frozen=True)
class _OnlyDrawn:
    draws: Draws
    start: int
    replies: int

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        rows = [min(row, self.replies - 1) for row in range(len(ids))]
        return F.one_hot(self.draws.choose(scores, rows, ids.shape[1] - self.start), scores.shape[1]).float()
