"""Attention over a packed row, one sample at a time. A dense mask would cost the square of the row's length."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from anytune.models.kernels.kv_cache import KVCache

_NAME = "sdpa_by_sample"
_BLOCK_SIZE = 96  # queries at once on a CPU, whose kernel computes masked scores too
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
Segments = tuple[int, ...]  # the length of the shared prefix, and then that of the rest of each sample
Parents = tuple[int, ...]  # the segment that each continues, if not all continue the prefix; a group shares its prompt


def why_unsupported(lm: Any) -> str | None:
    """Returns what rules the kernel out for `lm`, if anything. Only a probe shows whether the result is exact."""
    config = lm.config.get_text_config()
    # On a GPU a loop over short samples would be slower than the mask.
    if lm.device.type != "cpu" and lm.dtype == torch.float32:
        return "on a GPU it needs bf16 or fp16"
    for name, value in config.to_dict().items():
        if value and "drop" in name and ("attn" in name or "attention" in name):
            return f"the LM has {name}"
    if config._attn_implementation not in ("sdpa", _NAME) or not lm._supports_attention_backend:
        return "the LM's attention cannot be replaced"
    return None


def install(lm: Any) -> None:
    """Makes `lm` take a `segments` argument."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    lm.config.get_text_config()._attn_implementation = _NAME


def is_installed(lm: Any) -> bool:
    return lm.config.get_text_config()._attn_implementation == _NAME


def uninstall(lm: Any) -> None:
    if is_installed(lm):
        lm.config.get_text_config()._attn_implementation = "sdpa"


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    segments: Segments = (),
    parents: Parents = (),
    varlen_indices: Sequence[Tensor] = (),
    kv_cache: KVCache | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes 1 x heads x tokens x width, and returns 1 x tokens x heads x width."""
    if kv_cache and not segments:
        return kv_cache.attend(query, key, value, kwargs.get("scaling")), None
    if kv_cache:
        kv_cache.store(key, value)
    if not segments:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if kwargs.get("dropout") or any(kwargs.get(name) is not None for name in ("softcap", "position_bias", "s_aux")):
        raise NotImplementedError("the LM caps or biases its attention scores")
    if query.is_cuda:
        return _attend_on_gpu(query, key, value, segments, parents, varlen_indices, kwargs.get("scaling")), None
    return _CpuAttention.apply(query, key, value, paths(segments, parents), kwargs.get("scaling")), None


class _CpuAttention(torch.autograd.Function):
    """Calls the CPU's kernels directly. Autograd would copy each slice, and zero-fill a full row for its gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, paths: list[list[slice]], scale: float) -> Tensor:
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        logsumexps = []
        for path in paths:
            keys, values = _along(key, path), _along(value, path)
            for block, visible, mask in _query_blocks(path[-1], keys):
                output[:, block].transpose(1, 2)[:], logsumexp = _FORWARD(
                    query[:, :, block], keys[:, :, visible], values[:, :, visible], attn_mask=mask, scale=scale
                )
                logsumexps.append(logsumexp)
        ctx.save_for_backward(query, key, value, output, *logsumexps)
        ctx.paths, ctx.scale = paths, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *logsumexps = ctx.saved_tensors
        grad, output = grad.transpose(1, 2), output.transpose(1, 2)
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for *earlier, segment in ctx.paths:
            keys, values = _along(key, [*earlier, segment]), _along(value, [*earlier, segment])
            for block, visible, mask in _query_blocks(segment, keys):
                inputs = query[:, :, block], keys[:, :, visible], values[:, :, visible], output[:, :, block]
                grad_query[:, :, block], *block_grads = _BACKWARD(
                    grad[:, :, block], *inputs, logsumexps.pop(0), 0.0, False, attn_mask=mask, scale=ctx.scale
                )
                seen = [*earlier, slice(segment.start, block.stop)]
                for total, block_grad in zip((grad_key, grad_value), block_grads, strict=True):
                    for part, part_grad in zip(seen, block_grad.split(_lengths(seen), dim=2), strict=True):
                        total[:, :, part].add_(part_grad)
        return grad_query, grad_key, grad_value, None, None


@lru_cache(maxsize=4)  # every layer asks
def paths(segments: Segments, parents: Parents = ()) -> list[list[slice]]:
    """Returns, for each segment that has tokens, the slots that it attends to. Its own come last."""
    own = [slice(start, stop) for start, stop in pairwise(accumulate(segments, initial=0))]
    found = [[own[0]] if segments[0] else []]
    for index in range(1, len(segments)):
        found.append([*found[parents[index] if parents else 0], own[index]])
    return [path for path, length in zip(found, segments, strict=True) if length]


def _lengths(path: list[slice]) -> list[int]:
    return [part.stop - part.start for part in path]


def _along(states: Tensor, path: list[slice]) -> Tensor:
    if len(path) == 1:
        return states[:, :, path[0]]
    return torch.cat([states[:, :, part] for part in path], dim=2)


def _query_blocks(segment: slice, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields a block of queries, the keys up to the last of them, and their causal mask."""
    length = segment.stop - segment.start
    count = max(1, round(length / _BLOCK_SIZE))
    for start, stop in pairwise(segment.start + length * step // count for step in range(count + 1)):
        visible = keys.shape[2] - (segment.stop - stop)
        yield slice(start, stop), slice(visible), _causal_mask(stop - start, visible, keys.dtype)


@lru_cache(maxsize=32)
def _causal_mask(queries: int, keys: int, dtype: torch.dtype) -> Tensor:
    return torch.full((queries, keys), -torch.inf, dtype=dtype).triu(keys - queries + 1)


def _attend_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    parents: Parents,
    indices: Sequence[Tensor],
    scale: float | None,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    key_slots, cu_seq_q, cu_seq_k = indices
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if segments[0] or parents:
        key, value = key.index_select(0, key_slots), value.index_select(0, key_slots)
    max_q, max_k = max(segments), max(sum(_lengths(path)) for path in paths(segments, parents))
    settings: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), "enable_gqa": True}
    output: Any = varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **settings)
    return output[None]


def gpu_indices(segments: Segments, parents: Parents = ()) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the slots that each segment attends to, concatenated, and the cumulative lengths of queries and keys."""
    # The kernel leaves the gradient of a key that belongs to no segment uninitialised.
    found = paths(segments, parents)
    key_slots = torch.cat([torch.arange(part.start, part.stop) for path in found for part in path])
    queries, keys = filter(None, segments), (sum(_lengths(path)) for path in found)
    cu_seq_q, cu_seq_k = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
    return key_slots, cu_seq_q, cu_seq_k
