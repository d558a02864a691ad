"""The LM head fused with the KL divergence from a teacher, so that neither's logits ever all exist at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from anytune.models.kernels.cross_entropy import LOGITS_PER_CHUNK, TokenLosses
from anytune.models.kernels.onednn_linear import linear


class Predictions(NamedTuple):
    """What a model predicts at each label: the input of its frozen `head`, or with no head, the logits themselves."""

    states: Tensor
    head: Any = None

    def logits(self, rows: slice) -> Tensor:
        if self.head is None:
            return self.states[rows].float()
        return linear(self.states[rows], self.head.weight, self.head.bias).float()


def kl_divergence(logits: Tensor, teacher_logits: Tensor) -> TokenLosses:
    """Returns each row's KL(teacher || student), and in how many rows both have the same top token."""
    return _compare(logits, teacher_logits)[0]


def linear_kl_divergence(hidden: Tensor, head: Any, teacher: Predictions) -> TokenLosses:
    """Computes `kl_divergence(head(hidden), teacher's logits)` for a frozen head."""
    needs_grad = torch.is_grad_enabled() and hidden.requires_grad
    return TokenLosses(*_LinearKLDivergence.apply(hidden, head.weight, head.bias, teacher, needs_grad))


def _compare(logits: Tensor, teacher_logits: Tensor) -> tuple[TokenLosses, Tensor, Tensor]:
    """Also returns the student's log-probabilities and the teacher's probabilities."""
    # Heads are padded to different widths, and a student may have signal tokens. A teacher gives those no probability.
    logprobs = logits.float().log_softmax(dim=1)
    width = min(logits.shape[1], teacher_logits.shape[1])
    teacher_logprobs = teacher_logits[:, :width].log_softmax(dim=1)
    teacher_probs = teacher_logprobs.exp()
    losses = (torch.xlogy(teacher_probs, teacher_probs) - teacher_probs * logprobs[:, :width]).sum(dim=1)
    agreeing = (logprobs.argmax(dim=1) == teacher_logprobs.argmax(dim=1)).sum()
    return TokenLosses(losses, agreeing), logprobs, teacher_probs


class _LinearKLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher: Predictions, needs_grad: bool
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty(len(hidden), device=hidden.device)
        agreeing = torch.zeros((), dtype=torch.long, device=hidden.device)
        grad_hidden = torch.empty_like(hidden)
        chunk_size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // (2 * len(weight)))
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            result, logprobs, teacher_probs = _compare(linear(hidden[chunk], weight, bias), teacher.logits(chunk))
            losses[chunk] = result.losses
            agreeing += result.correct
            if needs_grad:
                grad_logits = logprobs.exp_() - F.pad(teacher_probs, (0, len(weight) - teacher_probs.shape[1]))
                grad_hidden[chunk] = linear(grad_logits.to(hidden.dtype), weight.T)
        ctx.save_for_backward(grad_hidden)
        return losses, agreeing

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return (grad_hidden * grad_losses[:, None]).to(grad_hidden.dtype), None, None, None, None
