"""Estimates a model's activation memory from short forward passes through a copy that has no weights."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models.chat_model import ChatModel
from anytune.models.kernels.cross_entropy import LOGITS_PER_CHUNK
from anytune.models.loading.meta_device import MemoryTracker
from anytune.models.portable.encoding import RawInput, pieces_per_pass
from anytune.models.processing.batch import IGNORE, Example, TokenBatch
from anytune.models.processing.packing import common_prefix, packed_length
from anytune.models.rollouts import REPLIES_PER_BATCH
from anytune.options import TrainOptions

_PROBE_LENGTHS = (8, 16, 24)


class ActivationMemory:
    """Fits the bytes saved for the backward pass to a cost per token, per attention score and per media item."""

    def __init__(self, model: ChatModel, samples: Iterable[Sample], device_type: str, options: TrainOptions) -> None:
        self._model, self._device_type, self._options = model.train(), device_type, options
        pad_id = model.processor.pad_id
        sizes, saved = [], []
        for length in _PROBE_LENGTHS:
            pair = tuple(Example([pad_id] * 2 + [pad_id + n] * (length - 2), [IGNORE] * length) for n in (1, 2))
            sizes.append([*_tokens_and_scores(TokenBatch(pair, model.processor.pack_limit)), 1])
            saved.append(self._saved_bytes(pair))
        costs = torch.linalg.solve(torch.tensor(sizes, dtype=torch.float64), torch.tensor(saved, dtype=torch.float64))
        self._per_token, self._per_score, _ = costs.clamp(min=0).tolist()

        self.encoder_peak_bytes = 0.0  # the peak of one pass of a frozen encoder
        self._per_item: dict[str, float] = {}
        self._rows: list[list[Example]] = []
        for sample in samples:
            try:
                examples = [self._without_media(example) for example in model.processor.examples(sample)]
            except AnytuneError:
                if not options.skip_bad_rows:
                    raise
            else:
                self._rows.append(self._as_trained(examples, sample.has_answer))

    def peak_bytes(self, ranks: int, batch_size: int, limits: tuple[int, int], checkpointing: bool) -> float:
        """Returns the peak for the samples' largest micro-batch, or with none, the largest that `limits` allow."""
        length, rows = self._model.processor.max_length, self._rows
        if not rows:
            copies = 2 if self._options.objective == "dpo" else 1
            made_up = ([Example([token] * length, [token] * length)] * copies for token in range(batch_size))
            rows = [self._as_trained(examples, has_answer=True) for examples in made_up]
        peak = 0.0
        for start in range(0, len(rows), batch_size):
            for rank in range(ranks):
                own = enumerate(rows[start : start + batch_size][rank::ranks])
                examples = [replace(example, group=group) for group, row in own for example in row]
                batch = self._model.batch_of(examples, splits_groups=self._options.objective == "grpo")
                for micro_batch in batch.split(*limits):
                    peak = max(peak, self._estimate(micro_batch, checkpointing))
                peak = max(peak, self._kv_cache_bytes(examples))
        return peak

    def _as_trained(self, examples: list[Example], has_answer: bool) -> list[Example]:
        """A generated reply is taken to be as long as the row's answer, or with none, as max_new_tokens."""
        if not has_answer:
            [example], more = examples, [self._model.processor.pad_id] * self._options.max_new_tokens
            examples = [replace(example, ids=example.ids + more, targets=example.targets + more)]
        return examples * self._options.grpo_group_size if self._options.objective == "grpo" else examples

    def _kv_cache_bytes(self, examples: list[Example]) -> int:
        if self._options.objective not in ("grpo", "distill") or not examples:
            return 0
        config = self._model.lm.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        per_token = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_width
        rows = min(len(examples), REPLIES_PER_BATCH) if self._options.objective == "grpo" else REPLIES_PER_BATCH
        return rows * max(len(example.ids) for example in examples) * per_token * self._model.lm.dtype.itemsize

    def quantized_weights(self) -> set[torch.Tensor]:
        """Returns the weights that `quantize` holds in 4 bits."""
        lm = self._model.lm
        linears = (layer for layer in lm.get_decoder().modules() if isinstance(layer, nn.Linear))
        weights = {layer.weight for layer in linears if layer is not lm.get_output_embeddings()}
        return {weight for weight in weights if self._model.recipe.quantize and not weight.requires_grad}

    def _estimate(self, batch: TokenBatch, checkpointing: bool) -> float:
        lm = self._model.lm
        config = lm.config.get_text_config()
        tokens, scores = _tokens_and_scores(batch)
        saved = self._per_token * tokens + self._per_score * scores
        per_layer = saved / config.num_hidden_layers
        if checkpointing:
            saved = per_layer + config.num_hidden_layers * tokens * config.hidden_size * lm.dtype.itemsize
        logits = batch.counts["lm"] * config.vocab_size
        # Fused, two fp32 copies of a chunk of logits. Otherwise all of them, their softmax and both gradients.
        loss = 8 * min(logits, LOGITS_PER_CHUNK[self._device_type]) if self._model.fuses_loss else 14 * logits
        media = sum(self._per_item[span.modality] for example in batch.examples for span in example.media)
        return saved + media + max(loss, per_layer / 2)  # the backward pass works on a part of one layer at a time

    def _saved_bytes(self, examples: tuple[Example, ...]) -> float:
        with MemoryTracker() as tracker, torch.enable_grad():
            _output = self._model(TokenBatch(examples, self._model.processor.pack_limit))  # keeps the graph alive
        return tracker.held

    def _without_media(self, example: Example) -> Example:
        """Measures the first item of each modality, and returns the example without its pixels and audio."""
        for span in example.media:
            if span.modality in self._per_item or not isinstance(span.content, RawInput):
                continue
            saved = 0.0
            if self._model.encoders_frozen:
                with MemoryTracker() as tracker:
                    self._model.encode[span.modality]([span.content])
                items_per_pass = pieces_per_pass(span.content.pieces[0], self._device_type) / len(span.content.pieces)
                self.encoder_peak_bytes = max(self.encoder_peak_bytes, max(1.0, items_per_pass) * tracker.peak)
            else:
                unlabelled = replace(example, targets=[IGNORE] * len(example.ids))
                saved = max(0.0, self._saved_bytes((unlabelled,)) - self._per_token * len(example.ids))
            self._per_item[span.modality] = saved / len(example.media)
        media = tuple(replace(span, content=RawInput([], span.tokens)) for span in example.media)
        return replace(example, media=media)


def _tokens_and_scores(batch: TokenBatch) -> tuple[int, int]:
    """Returns the tokens that are computed, and the attention scores of one head, which eager attention saves."""
    lengths = [len(example.ids) for example in batch.examples]
    if not batch.pack_limit:
        return len(lengths) * max(lengths), len(lengths) * max(lengths) ** 2
    prefix = common_prefix(batch.examples)
    tokens = (
        packed_length(batch.examples, prefix) if batch.shares_prompts else sum(lengths) - prefix * (len(lengths) - 1)
    )
    tokens += batch.tokens - sum(lengths)  # a row's further sequences
    return tokens, tokens**2
