"""What a forward pass computes at each label. Where it can, it does so inside the head, a chunk of logits at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from anytune.models.kernels.cross_entropy import TokenLosses, linear_cross_entropy
from anytune.models.kernels.kl_divergence import Predictions, kl_divergence, linear_kl_divergence


class TokenLoss(ABC):
    @abstractmethod
    def fused(self, hidden: Tensor, head: Any, labels: Tensor) -> TokenLosses:
        """Takes the input of a frozen, linear head."""

    @abstractmethod
    def of_logits(self, logits: Tensor, labels: Tensor) -> TokenLosses: ...


@dataclass(frozen=True)
class CrossEntropy(TokenLoss):
    temperature: float = 1.0

    def fused(self, hidden: Tensor, head: Any, labels: Tensor) -> TokenLosses:
        return linear_cross_entropy(hidden, head, labels, self.temperature)

    def of_logits(self, logits: Tensor, labels: Tensor) -> TokenLosses:
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        return TokenLosses(F.cross_entropy(logits, labels, reduction="none"), (logits.argmax(dim=1) == labels).sum())


@dataclass(frozen=True)
class KLDivergence(TokenLoss):
    teacher: Predictions

    def fused(self, hidden: Tensor, head: Any, labels: Tensor) -> TokenLosses:
        return linear_kl_divergence(hidden, head, self.teacher)

    def of_logits(self, logits: Tensor, labels: Tensor) -> TokenLosses:
        return kl_divergence(logits, self.teacher.logits(slice(None)))


class RecordPredictions(TokenLoss):
    """Keeps a teacher's predictions for `KLDivergence`. Its losses are zero."""

    predictions: Predictions

    def fused(self, hidden: Tensor, head: Any, labels: Tensor) -> TokenLosses:
        self.predictions = Predictions(hidden, head)
        return TokenLosses(hidden.new_zeros(len(labels)), labels.new_zeros(()))

    def of_logits(self, logits: Tensor, labels: Tensor) -> TokenLosses:
        return self.fused(logits, None, labels)
