"""Continuous batching: a reply joins the batch between two tokens, and leaves it when it ends.

transformers' own continuous batching takes token ids alone, so it cannot carry the embeddings of media.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anytune.data.sample import Sample
from anytune.models.chat_model import ChatModel
from anytune.models.kernels.kv_cache import KVCache
from anytune.models.lm.generation import LogitsProcessor, is_sampled, warpers
from anytune.models.processing.batch import Example
from anytune.models.protocol import Reply
from anytune.options import Sampling


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities, before any penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Draft:
    """A reply that is being generated. It has its own settings and random numbers, so no neighbour affects it."""

    prompt: Example
    packs: bool  # whether it can share a batch
    budget: int
    stop_ids: Sequence[int]
    processors: Sequence[LogitsProcessor]
    generator: torch.Generator | None  # None for greedy decoding
    opening: Sequence[int] = ()
    """The tokens that it must begin with."""
    top_logprobs: int | None = None
    """How many alternatives to record for each token. With None, it records no log-probabilities."""
    on_token: Callable[[], bool] | None = None
    """Is called after each token, and returns whether generation should continue."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    is_finished: bool = False

    def choose(self, logits: Tensor) -> Tensor:
        """Returns the next token, without waiting for the device."""
        if len(self.ids) < len(self.opening):
            return torch.tensor(self.opening[len(self.ids)], device=logits.device)
        scores = logits[None].float()
        if self.processors:
            generated = torch.tensor([self.ids], dtype=torch.long, device=logits.device)
            for processor in self.processors:
                scores = processor(generated, scores)
        if self.generator is None:
            return scores[0].argmax()
        # An extreme penalty can overflow, and a NaN would fail the whole batch.
        probs = scores.nan_to_num().softmax(dim=1).to(self.generator.device)
        return torch.multinomial(probs, 1, generator=self.generator)[0, 0]

    def accept(self, token: int, logits: Tensor) -> None:
        self.ids.append(token)
        if self.top_logprobs is not None and token < len(logits) and token not in self.stop_ids:
            logprobs = logits.float().log_softmax(dim=0)
            values, tokens = logprobs.topk(self.top_logprobs)
            top = list(zip(tokens.tolist(), values.tolist(), strict=True))
            self.logprobs.append(TokenLogprobs(token, float(logprobs[token]), top))
        is_stopped = self.on_token is not None and not self.on_token()
        self.is_finished = is_stopped or token in self.stop_ids or len(self.ids) == self.budget


class ContinuousBatch:
    """Any thread may call `start`. One thread at a time calls the other methods, without gradients."""

    def __init__(self, model: ChatModel) -> None:
        self._model, self._generator = model, model.generator
        self._cache: KVCache | None = None
        self._signals: Any = None
        self.drafts: list[Draft] = []
        """Those in progress, in the order of the cache's rows."""

    def start(self, sample: Sample, sampling: Sampling) -> Draft:
        """Tokenizes the prompt and decodes its media. It runs no module."""
        [prompt], packs = self._model.read_prompts([sample], sampling, synced_ranks=False)
        budget = self._generator.budget(len(prompt.ids), sampling)
        processors = self._generator.processors(sampling, 0, budget) + warpers(sampling)
        generator = None
        if is_sampled(sampling):
            generator = torch.Generator(self._model.lm.device)
            generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        return Draft(prompt, packs, budget, self._generator.stop_ids, processors, generator)

    def join(self, drafts: list[Draft]) -> None:
        """Runs the prompts, and gives each its first token. If that fails, the batch is as it was."""
        prompts = [draft.prompt for draft in drafts]
        cache, logits, self._signals = self._generator.prefill(prompts, self._model.encode_prompts)
        if self._cache:
            cache.extend(self._cache)
        self._advance(drafts, logits, cache, self.drafts)

    def step(self) -> None:
        """Gives every draft one more token. If that fails, the batch is empty."""
        drafts, cache = self.drafts, self._cache
        assert cache
        self.drafts, self._cache = [], None
        tokens = torch.tensor([draft.ids[-1:] for draft in drafts], device=self._model.lm.device)
        self._advance(drafts, self._generator.decode_step(cache, tokens, self._signals), cache, [])

    def _advance(self, drafts: list[Draft], logits: Tensor, cache: KVCache, others: list[Draft]) -> None:
        """Gives each draft a token, and keeps those that go on. The rows of the `others` follow theirs in the cache."""
        tokens = torch.stack([draft.choose(row) for draft, row in zip(drafts, logits, strict=True)]).tolist()
        for draft, token, row in zip(drafts, tokens, logits, strict=True):
            draft.accept(token, row)
        rows = drafts + others
        if any(draft.is_finished for draft in drafts):
            rows = [rows[row] for row in cache.drop([draft.is_finished for draft in rows])]
        self.drafts, self._cache = rows, cache if rows else None

    def complete_alone(self, draft: Draft) -> None:
        """Generates a whole reply that cannot share a batch, with the LM's own `generate`."""

        def choose(logits: Tensor) -> tuple[int, bool]:
            draft.accept(int(draft.choose(logits)), logits)
            return draft.ids[-1], draft.is_finished

        self._generator.generate_with(self._model.left_padded([draft.prompt], False), draft.budget, choose)

    def text_of(self, draft: Draft) -> str:
        return self._generator.decode(draft.ids).text

    def reply_of(self, draft: Draft) -> Reply:
        """Its media is not yet decoded."""
        [media] = self._model.pending_media([draft.prompt], [draft.ids], False)
        return replace(self._generator.decode(draft.ids, media), prompt_tokens=len(draft.prompt.ids))
