"""Finds out, by trying them, which layouts an LM computes exactly. There is no table of architectures to go stale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.errors import AnytuneError, first_line
from anytune.models import layouts
from anytune.models.batch import IGNORE, Example
from anytune.models.layouts import Abilities, Layout
from anytune.models.pretrained import quiet_transformers
from anytune.models.taps import logits_at

_NO_LIMIT = 2**31
_PREFIX = 2


def context_length(lm: Any) -> int:
    config = lm.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else _NO_LIMIT


def probe(lm: Any, pad_id: int) -> Abilities:
    vocabulary = lm.get_input_embeddings().num_embeddings
    tokens = [(17 * step + 11) % vocabulary for step in range(12)]
    other, subject = (Example(ids, [IGNORE] * len(ids)) for ids in (tokens[:9], tokens[:_PREFIX] + tokens[9:]))
    with quiet_transformers(), torch.enable_grad():
        try:
            single = layouts.padded([subject], pad_id)
            alone, _ = _run(lm, single, single.slots[0])
            _, looks_ahead = _run(lm, single, single.slots[0][:_PREFIX])
        except Exception as error:
            raise AnytuneError(f"the language model fails on a few tokens: {first_line(error)}") from error
        if looks_ahead:
            raise AnytuneError(f"{type(lm).__name__} is not causal: it would see the answers that it should predict")

        def is_exact(lay_out: Callable[[Sequence[Example]], Layout]) -> bool:
            try:
                layout = lay_out([other, subject])
                logits, leak = _run(lm, layout, layout.slots[1])
            except Exception:  # whatever the reason, this layout is not for this model
                return False
            # Rounding hides a small leak from the logits, but a gradient is either exactly zero or it is not.
            tolerance = 1e-3 if lm.dtype == torch.float32 else 0.1
            return not leak and bool((logits - alone).norm() <= tolerance * (alone - alone.mean()).norm())

        packs = is_exact(layouts.packed)
        shares = packs and is_exact(lambda pair: layouts.packed_behind_prefix(pair, _PREFIX, lm.dtype))
        pads_left = packs or is_exact(lambda pair: layouts.padded(pair, pad_id, left=True))
    window = _attention_window(lm)
    return Abilities(context_length(lm) if packs else None, window if shares else 0, pads_left)


def _run(lm: Any, layout: Layout, own: Tensor) -> tuple[Tensor, bool]:
    """The logits at the slots `own`, and whether they depend on a token in any other slot."""
    seen: list[Tensor] = []

    def watch(embeddings: Tensor) -> Tensor:
        seen.append(embeddings.detach().requires_grad_())
        return seen[0].clone()

    logits = logits_at(lm, layout, own, watch).float()
    (gradient,) = torch.autograd.grad(logits.logsumexp(dim=1).sum(), seen[0])
    return logits.detach(), bool(gradient.flatten(0, 1).cpu().index_fill(0, own, 0).abs().gt(0).any())


def _attention_window(lm: Any) -> int:
    """Our own mask replaces the model's, so it is exact only on rows that fit inside any local attention window."""
    settings = lm.config.get_text_config().to_dict()
    windows = [
        value
        for name, value in settings.items()
        if ("window" in name or "attention_chunk" in name) and "layers" not in name and "pattern" not in name
        if type(value) is int and value > 0
    ]
    return min([*windows, context_length(lm)])
