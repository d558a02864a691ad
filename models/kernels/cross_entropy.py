"""The LM head fused with cross-entropy, a chunk of rows at a time, so that all logits never exist at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anytune.models.kernels.onednn_linear import linear

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}


class TokenLosses(NamedTuple):
    losses: Tensor  # one for each label
    correct: Tensor  # how many labels were the most likely token


def supports(head: nn.Module) -> bool:
    # The gradient is computed before the loss scale is known, and in fp16 its small values would underflow.
    is_plain = type(head) is nn.Linear and head.weight.dtype != torch.float16
    return is_plain and not any(parameter.requires_grad for parameter in head.parameters())


def linear_cross_entropy(hidden: Tensor, head: Any, labels: Tensor, temperature: float = 1.0) -> TokenLosses:
    """Computes `F.cross_entropy(head(hidden) / temperature, labels, reduction="none")` for a frozen head."""
    needs_grad = torch.is_grad_enabled() and hidden.requires_grad
    bias = head.bias
    if temperature != 1:
        hidden, bias = hidden / temperature, None if bias is None else bias / temperature
    return TokenLosses(*_LinearCrossEntropy.apply(hidden, labels.to(hidden.device), head.weight, bias, needs_grad))


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None, needs_grad: bool
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty(len(hidden), device=hidden.device)
        predictions = torch.empty_like(labels)
        grad_hidden = torch.empty_like(hidden)
        chunk_size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = linear(hidden[chunk], weight, bias).float()
            top_logit, top_token = logits.max(dim=1, keepdim=True)
            margin = top_logit - logits.gather(1, labels[chunk, None])
            probs = torch.softmax(logits, dim=1, out=logits)
            # The label's probability may have underflowed to zero, and the top token's cannot.
            losses[chunk] = (margin - probs.gather(1, top_token).log())[:, 0]
            predictions[chunk] = top_token[:, 0]
            if needs_grad:
                probs.scatter_(1, labels[chunk, None], -1.0, reduce="add")  # now the gradient of the logits
                grad_hidden[chunk] = linear(probs.to(hidden.dtype), weight.T)
        ctx.save_for_backward(grad_hidden)
        return losses, (predictions == labels).sum()

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return (grad_hidden * grad_losses[:, None]).to(grad_hidden.dtype), None, None, None, None
