"""Generating replies with the LM."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError
from anytune.models.kernels.kv_cache import KVCache
from anytune.models.lm.constraints import AllowedAnswers, CountPenalty, LoopGuard
from anytune.models.lm.draws import Draws
from anytune.models.lm.forward import LMInputs, run_lm, splicing
from anytune.models.lm.probe import context_length
from anytune.models.loading.pretrained import quiet_transformers
from anytune.models.outputs.signals import SignalLogitsProcessor, SignalVocabulary
from anytune.models.processing import packing
from anytune.models.processing.batch import IGNORE, Example, groups_of
from anytune.models.processing.packing import Layout
from anytune.models.processing.processor import Processor
from anytune.models.processing.replies import ReplyDecoder
from anytune.models.processing.sentinels import MEDIA
from anytune.models.protocol import PendingMedia, PromptTooLong, Reply, TextListener
from anytune.options import Sampling

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}


class Generator:
    """Generates from packed prompts where the LM allows, and else with its own `generate`, which knows its cache."""

    def __init__(self, lm: Any, processor: Processor) -> None:
        chat, signal_ids = processor.chat, processor.signal_ids
        self._processor, self._pack_limit = processor, processor.pack_limit or 0
        self.lm, self.pad_id, self.signal_ids = lm, processor.pad_id, signal_ids
        self._answer_ids: dict[str, list[int]] = {}  # of the latest allowed_answers
        self._decode_text = ReplyDecoder(chat)
        self.openers = {block[0]: modality for modality, block in signal_ids.blocks.items()}
        self.published_config = lm.generation_config
        lm.generation_config = GenerationConfig()  # or published defaults, such as a repetition penalty, would apply

        published = self.published_config.eos_token_id
        stop_ids = {chat.tokenizer.convert_tokens_to_ids(chat.end_token), chat.tokenizer.eos_token_id}
        stop_ids.update(published if isinstance(published, list) else [published])
        self.stop_ids = sorted(stop_ids - {None})

    def generate_packed(
        self,
        prompts: Sequence[Example],
        encode: Callable[[Sequence[Example], Layout], LMInputs],
        sampling: Sampling,
        listener: TextListener | None,
        draws: Draws | None = None,
    ) -> list[list[int]]:
        """Returns what `generate` would. It computes no padding, a shared prefix once, and no row that has ended.

        It is for an LM with variable-length attention. That has passed a probe with a shared prefix, which shows that
        its tokens meet only in attention, and so that keys and values are all the state it has.
        """
        lm, budget = self.lm, self.budget(max(len(prompt.ids) for prompt in prompts), sampling)
        processors = self.processors(sampling, 0, budget) + warpers(sampling)
        streamer = listener and _Streamer(lambda ids: self.decode(ids).text, listener)

        cache, logits, signals = self.prefill(prompts, encode)
        replies = [list[int]() for _ in prompts]
        active = list(range(len(prompts)))  # the prompt in each row of the cache
        generated = torch.zeros(len(prompts), 0, dtype=torch.long, device=lm.device)
        for step in range(1, budget + 1):
            scores = logits.float()
            for processor in processors:
                scores = processor(generated, scores)
            if draws:
                tokens = draws.choose(scores, active, step - 1)
            elif is_sampled(sampling):
                tokens = _draw(scores, active, len(prompts))
            else:
                tokens = scores.argmax(dim=1)
            generated = torch.cat([generated, tokens[:, None]], dim=1)
            for index, token in zip(active, tokens.tolist(), strict=True):
                replies[index].append(token)

            finished = [replies[index][-1] in self.stop_ids for index in active]
            if (streamer and not streamer.advance(replies[0])) or all(finished) or step == budget:
                break
            if any(finished):
                kept = cache.drop(finished)
                active, generated = [active[row] for row in kept], generated[kept]
            logits = self.decode_step(cache, generated[:, -1:], signals)
        if streamer:
            streamer.send(self.decode(replies[0]).text)
        return replies

    def prefill(
        self, prompts: Sequence[Example], encode: Callable[[Sequence[Example], Layout], LMInputs]
    ) -> tuple[KVCache, Tensor, SignalVocabulary | None]:
        """Returns a cache of the prompts, the logits at the end of each, and what `decode_step` needs beside them."""
        cache, last_logits, done = KVCache([len(prompt.ids) for prompt in prompts], self.lm.device), [], 0
        for group in self._prefill_groups(prompts):
            inputs = encode(group, packing.packed_varlen(group, packing.common_prefix(group), self.lm.dtype))
            cache.begin_prompts(done, inputs.layout.slots)
            last_slots = torch.stack([slots[-1] for slots in inputs.layout.slots])
            last_logits.append(run_lm(self.lm, inputs, last_slots, kv_cache=cache).logits)
            done += len(group)
        return cache, torch.cat(last_logits), inputs.signals

    def decode_step(self, cache: KVCache, tokens: Tensor, signals: SignalVocabulary | None) -> Tensor:
        """Adds a column of tokens to the cache, and returns the logits after them."""
        layout = Layout(packing.unmasked_inputs(tokens, cache.begin_step(), self.lm.dtype), [])
        slots = torch.arange(len(tokens), device=self.lm.device)
        return run_lm(self.lm, LMInputs(layout, signals=signals), slots, kv_cache=cache).logits

    def _prefill_groups(self, prompts: Sequence[Example]) -> Iterator[list[Example]]:
        """Splits the prompts, in order, into packed rows that bound the memory for activations."""
        prefix, limit = packing.common_prefix(prompts), _PREFILL_TOKENS[self.lm.device.type]
        group: list[Example] = []
        tokens = 0
        for copies in groups_of(prompts):  # the copies of a prompt are computed once
            tokens += len(copies[0].ids) - prefix
            if group and tokens > min(limit, self._pack_limit - prefix):
                yield group
                group, tokens = [], len(copies[0].ids) - prefix
            group += copies
        yield group

    def generate(
        self,
        inputs: LMInputs,
        sampling: Sampling,
        synced_ranks: bool,
        listener: TextListener | None,
        num_prompts: int,
        draws: Draws | None = None,
    ) -> list[list[int]]:
        """Returns the ids of each reply, with its stop token.

        `inputs` has `num_beams` rows for each prompt. Any rows after those of the `num_prompts` are dummies.
        """
        num_rows, prompt_length = inputs.layout.inputs["input_ids"].shape
        budget, do_sample = self.budget(prompt_length, sampling), is_sampled(sampling)
        settings = {"max_new_tokens": budget, "eos_token_id": self.stop_ids, "pad_token_id": self.pad_id}
        if do_sample:
            settings |= sampling.model_dump(include={"temperature", "top_p", "top_k"})
        if sampling.num_beams > 1:  # of a closed set, the likeliest answer is wanted, whatever its length
            settings |= {"num_beams": sampling.num_beams, "length_penalty": 0.0 if sampling.allowed_answers else 1.0}

        criteria = StoppingCriteriaList()
        streamer = listener and _Streamer(lambda ids: self.decode(ids[prompt_length:]).text, listener)
        if streamer and sampling.num_beams == 1:  # the best beam is known only at the end
            criteria.append(streamer)
        if num_rows > num_prompts * sampling.num_beams:
            criteria.append(_StopDummyRows(num_prompts))

        processors = self.processors(sampling, prompt_length, budget)
        if draws:
            processors.append(draws.as_processor(prompt_length, num_prompts))

        with quiet_transformers(), splicing(self.lm, inputs), _without_expansion(self.lm):
            rows = self.lm.generate(
                **inputs.layout.inputs_on(self.lm.device),
                generation_config=GenerationConfig(**settings, do_sample=do_sample, use_cache=True),
                logits_processor=LogitsProcessorList(processors),
                stopping_criteria=criteria,
                synced_gpus=synced_ranks,
            )
        replies = [row[: self._length_before_stop(row) + 1] for row in rows[:num_prompts, prompt_length:].tolist()]
        if streamer:
            streamer.send(self.decode(replies[0]).text)
        return replies

    def generate_with(self, inputs: LMInputs, budget: int, choose: Callable[[Tensor], tuple[int, bool]]) -> None:
        """Runs the LM's own `generate` on one row. `choose` returns each token, and whether it is the last."""
        is_finished = False

        def only_chosen(_ids: Tensor, logits: Tensor) -> Tensor:
            nonlocal is_finished
            token, is_finished = choose(logits[0])
            return F.one_hot(torch.tensor([token], device=logits.device), max(token + 1, logits.shape[1])).float()

        with quiet_transformers(), splicing(self.lm, inputs):
            self.lm.generate(
                **inputs.layout.inputs_on(self.lm.device),
                generation_config=GenerationConfig(max_new_tokens=budget, pad_token_id=self.pad_id, use_cache=True),
                logits_processor=LogitsProcessorList([only_chosen]),
                stopping_criteria=StoppingCriteriaList([lambda ids, _, **__: ids.new_tensor([is_finished]).bool()]),
            )

    def budget(self, prompt_length: int, sampling: Sampling) -> int:
        """Returns the most tokens that a reply may have."""
        limit = context_length(self.lm)
        if prompt_length >= limit:
            raise PromptTooLong(f"a prompt has {prompt_length} tokens, and the LM takes only {limit}")
        return min(sampling.max_new_tokens, limit - prompt_length)

    def processors(self, sampling: Sampling, start: int, budget: int) -> list[LogitsProcessor]:
        """The reply starts at column `start`."""
        processors: list[LogitsProcessor] = []
        if self.openers:  # first, as it widens the scores to all signal tokens
            processors.append(SignalLogitsProcessor(self.signal_ids, self.stop_ids, sampling, start, budget))
        if sampling.repetition_penalty != 1:
            # The prompt holds the end token, and placeholders for media, which must not be penalized.
            processors.append(RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty, prompt_ignore_length=start))
        if sampling.frequency_penalty or sampling.presence_penalty:
            processors.append(CountPenalty(sampling.frequency_penalty, sampling.presence_penalty, start))
        if sampling.max_repeats:
            processors.append(LoopGuard(sampling.max_repeats, start))
        if sampling.allowed_answers:
            known = self._answer_ids
            self._answer_ids = {text: known.get(text) or self._tokenize(text) for text in sampling.allowed_answers}
            longest = max(map(len, self._answer_ids.values()))
            if longest > budget:
                raise AnytuneError(f"an allowed answer has {longest} tokens, and the reply has room for {budget}")
            processors.append(AllowedAnswers(list(self._answer_ids.values()), self.stop_ids, start))
        return processors

    def _tokenize(self, answer: str) -> list[int]:
        """Returns the labels that the answer has in training, with whatever the chat template puts before it."""
        turns = Message("user", ("?",)), Message("assistant", (answer,))
        labels = (one for one in self._processor.example(Sample("allowed_answers", turns)).targets if one != IGNORE)
        return list(takewhile(lambda token: token not in self.stop_ids, labels))

    def decode(self, ids: list[int], media: Iterable[PendingMedia] | None = None) -> Reply:
        """`media` has an item for each block of signal tokens. Without it, only the reply's text is usable."""
        length = self._length_before_stop(ids)
        text_ids: list[int] = []
        block_starts, placeholders = [], []
        for token in ids[:length]:
            if token in self.openers:
                block_starts.append(len(text_ids))
                placeholders.append(SimpleNamespace(modality=self.openers[token]))
            elif token < self.signal_ids.vocabulary or not self.openers:
                text_ids.append(token)

        first, *texts = self._decode_text(text_ids, block_starts).split(MEDIA)
        items = placeholders if media is None else media
        parts = [first, *(part for pair in zip(items, texts, strict=True) for part in pair)]
        return Reply(tuple(part for part in parts if part != ""), "stop" if length < len(ids) else "length", len(ids))

    def _length_before_stop(self, ids: list[int]) -> int:
        return next((index for index, token in enumerate(ids) if token in self.stop_ids), len(ids))


@contextmanager
def _without_expansion(lm: Any) -> Iterator[None]:
    """The rows are already repeated for each beam. `generate` would repeat each image, and mix up a row's several."""
    lm._expand_inputs_for_generation = lambda input_ids, expand_size, is_encoder_decoder, **inputs: (input_ids, inputs)
    try:
        yield
    finally:
        del lm._expand_inputs_for_generation


def is_sampled(sampling: Sampling) -> bool:
    return sampling.temperature > 1e-5  # anything lower is greedy in effect, and would overflow


def warpers(sampling: Sampling) -> list[LogitsProcessor]:
    """Returns those that `generate` makes from the same settings."""
    if not is_sampled(sampling):
        return []
    found = [TemperatureLogitsWarper(float(sampling.temperature))]
    if sampling.top_k:
        found.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        found.append(TopPLogitsWarper(sampling.top_p))
    return found


def _draw(scores: Tensor, active: list[int], num_prompts: int) -> Tensor:
    """Draws for the rows that have ended too, so that a seed gives the same replies as it does with `generate`."""
    probs = scores.new_ones(num_prompts, scores.shape[1])
    probs[active] = scores.softmax(dim=1)
    return torch.multinomial(probs, 1)[active, 0]


class _StopDummyRows(StoppingCriteria):
    def __init__(self, num_prompts: int) -> None:
        self.num_prompts = num_prompts

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.arange(len(input_ids), device=input_ids.device) >= self.num_prompts


class _Streamer(StoppingCriteria):
    """Sends a listener the first row's new text after each token, and stops all rows when it returns False."""

    def __init__(self, decode: Callable[[list[int]], str], listener: TextListener) -> None:
        self.decode, self.listener = decode, listener
        self.sent = 0

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([not self.advance(input_ids[0].tolist())], device=input_ids.device)

    def advance(self, ids: list[int]) -> bool:
        # A character's bytes can span tokens, so an incomplete one is held back.
        return self.send(self.decode(ids).rstrip("\ufffd"))

    def send(self, text: str) -> bool:
        piece = text[self.sent :]
        self.sent += len(piece)
        return self.listener(piece)
