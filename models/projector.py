"""The trained bridge from an encoder's features to the LM's embeddings."""

import torch
from torch import Tensor, nn

_FEWEST_CALIBRATION_ROWS = 16


class Projector(nn.Module):
    """Standardises features with statistics fixed before its first update, then applies a linear layer or an MLP.

    Encoder features are mostly one large vector that all items share. Taking it away leaves what tells items apart,
    and the projector learns in far fewer updates.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, kind: str, width_in: int, width_out: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width_in))
        self.register_buffer("spread", torch.ones(width_in))
        self.layers = nn.Sequential(nn.Linear(width_in, width_out))
        if kind == "mlp":
            self.layers.extend([nn.GELU(), nn.Linear(width_out, width_out)])

    def forward(self, features: Tensor) -> Tensor:
        standardised = (features.float() - self.mean) / self.spread
        return self.layers(standardised.to(next(self.parameters()).dtype))

    def calibrate(self, features: Tensor) -> None:
        """`features` is rows x width. Too few distinct rows say nothing about the spread, and change nothing."""
        if len(features) < _FEWEST_CALIBRATION_ROWS:
            return
        spread, mean = torch.std_mean(features.double(), dim=0, correction=0)
        if spread.mean() <= 1e-3 * mean.abs().mean():
            return
        self.mean.copy_(mean)
        # The floor keeps a channel that happens to be still in the training data from blowing up later.
        self.spread.copy_(spread.clamp(min=0.5 * float(spread.median().clamp(min=0.1 * spread.mean()))))
