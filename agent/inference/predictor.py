"""Generates replies, in batches or as a stream, and decodes their media."""

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, repeat
from queue import SimpleQueue
from typing import Any

import torch

from anytune.agent.checkpoints.delta import Baseline, Delta
from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.failures import failing_together
from anytune.agent.distributed.launch import find_device
from anytune.agent.distributed.random_state import fork_rng
from anytune.agent.engine.out_of_memory import explain_out_of_memory
from anytune.agent.factory import rebuild_model
from anytune.agent.inference.questions import with_questions
from anytune.console import log
from anytune.data.formats.reader import parse_prompt
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models.custom import move_to
from anytune.models.kernels.summary import kernel_notes, kernels_line
from anytune.models.loading.device_map import read_device_map
from anytune.models.protocol import Reply, TextListener, TunableModel
from anytune.options import MODALITIES, Sampling

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Text, a list of messages, or a row with `messages` and its media."""


class Predictor:
    def __init__(self, model: TunableModel, ranks: Ranks, synced_ranks: bool = False) -> None:
        """`synced_ranks` says that the weights are partitioned, so all ranks must call the model together."""
        self.model, self.ranks, self.synced_ranks = model, ranks, synced_ranks
        self._lock = threading.Lock()

    @contextmanager
    def using_model(self, training: bool) -> Iterator[None]:
        """Sets train or eval mode, and holds the model for this thread, as a stream generates in another."""
        phase = "training" if training else "validating or answering"
        with self._lock, torch.set_grad_enabled(training), explain_out_of_memory(phase):
            if self.ranks.device.type == "cuda":
                torch.cuda.set_device(self.ranks.device)  # each thread has its own current device
            if self.model.root.training != training:
                self.model.train(training)
            yield

    def predict(self, prompt: Any, settings: dict[str, Any]) -> Reply | list[Reply] | Iterator[Any]:
        """Takes the arguments of `DeepSpeedAgent.predict`."""
        if prompt is None:
            raise AnytuneError("predict needs a prompt")
        custom_modalities = self.model.recipe.custom_modalities if self.model.recipe else ()
        media = {}
        for modality in (*MODALITIES, *custom_modalities):
            if modality in settings:
                raise AnytuneError(f"unknown option {modality}; did you mean {modality}s=[...]?")
            files = settings.pop(f"{modality}s", None)
            if files is not None and not (isinstance(files, list | tuple) and not files):
                media[f"{modality}s"] = files
        stream, batch_size = settings.pop("stream", False), settings.pop("batch_size", 16)
        sampling = Sampling(**settings)
        if not isinstance(batch_size, int) or batch_size < 1:
            raise AnytuneError(f"batch_size should be a positive whole number (got {batch_size!r})")

        # A list is a batch of prompts, unless it holds the messages of one conversation.
        is_list = isinstance(prompt, list | tuple)
        if not is_list or any(isinstance(item, Mapping) and ("role" in item or "content" in item) for item in prompt):
            sample = parse_prompt({**_as_row(prompt), **media}, "the prompt", custom_modalities)
            sample = with_questions(sample, self.model.questions)
            if stream:
                return self.stream(sample, sampling)
            return self.decoded(self.drafts([sample], sampling, 1)[0], sampling)

        if media:
            raise AnytuneError('in a batch, give each prompt its own media, as in {"messages": [...], "images": [...]}')
        if stream:
            raise AnytuneError("a stream answers one prompt, not a batch")
        samples = [parse_prompt(_as_row(item), f"prompt {n}", custom_modalities) for n, item in enumerate(prompt, 1)]
        samples = [with_questions(sample, self.model.questions) for sample in samples]
        return [self.decoded(reply, sampling) for reply in self.drafts(samples, sampling, batch_size)]

    def drafts(
        self, samples: Sequence[Sample], sampling: Sampling, batch_size: int, listener: TextListener | None = None
    ) -> list[Reply]:
        """Returns replies whose media is not yet decoded."""
        replies: list[Reply] = []
        with ExitStack() as stack:
            if self.synced_ranks:
                stack.enter_context(failing_together())
            stack.enter_context(self.using_model(training=False))
            if sampling.seed is not None:  # it must not change the random state that training continues with
                stack.enter_context(fork_rng(self.ranks.device, sampling.seed))
            if self.synced_ranks:
                sizes = self.ranks.all_gather([len(samples), min(batch_size, len(samples))])
                if len(sizes.unique(dim=0)) > 1:
                    raise AnytuneError("under ZeRO-3, every rank must pass predict the same number of prompts")
            for start in range(0, len(samples), batch_size):
                batch = samples[start : start + batch_size]
                replies += self.model.generate(batch, sampling, self.synced_ranks, listener)
        return replies

    def decoded(self, reply: Reply, sampling: Sampling) -> Reply:
        """Runs the decoders. A reply's first media item gets the caller's seed, and each later one the next number."""
        seeds = repeat(None) if sampling.seed is None else count(sampling.seed)
        with self.using_model(training=False):
            parts = [part if isinstance(part, str) else part.render(sampling, next(seeds)) for part in reply.parts]
        return replace(reply, parts=tuple(parts))

    def stream(self, sample: Sample, sampling: Sampling) -> Iterator[Any]:
        """Yields the text in pieces, and then the media. Closing it early stops generation, and decodes nothing."""
        pieces: SimpleQueue[str | None] = SimpleQueue()
        closed = threading.Event()

        def listen(piece: str) -> bool:
            pieces.put(piece)
            return not closed.is_set()

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.drafts, [sample], sampling, 1, listen)
            future.add_done_callback(lambda _: pieces.put(None))
            try:
                yield from filter(None, iter(pieces.get, None))
            finally:
                closed.set()
        yield from self.decoded(future.result()[0], sampling).media

    def call_generate(self, request: Any, settings: Mapping[str, Any], dtype: torch.dtype | None) -> Any:
        """Calls a custom model's own `generate`. With a `dtype`, tensors are moved and cast as a batch's are."""
        name, generate = type(self.model.root).__name__, getattr(self.model.root, "generate", None)
        if not callable(generate):
            raise AnytuneError(f"{name} has no method generate")
        try:
            inspect.signature(generate).bind(request, **settings)
        except TypeError as error:
            raise AnytuneError(f"cannot call {name}.generate: {error}") from error
        if dtype:
            request, settings = move_to((request, dict(settings)), self.ranks.device, dtype)
        with self.using_model(training=False):
            return generate(request, **settings)


def load_for_inference(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], strict: bool
) -> tuple[TunableModel, Delta]:
    """With a `device_map` among the overrides, the model stays on the host, for its `spread` to move."""
    overrides, device = dict(overrides), find_device()
    if overrides.pop("device_map", None):
        device = torch.device("cpu")
        overrides["kernels"] = False  # they expect all layers on one device
    model = rebuild_model(checkpoint, overrides, strict, device)
    delta = Delta(model, None, Ranks(device), Baseline(model, ()))
    delta.load(checkpoint, strict, untouched=True)
    return model, delta


def restore(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], ranks: Ranks | None = None, folds: bool = True
) -> Predictor:
    """Loads a checkpoint to generate or evaluate, with no engine. Each rank holds the whole model."""
    device_map = overrides.get("device_map") and read_device_map(overrides["device_map"])
    if device_map and ranks and ranks.world_size > 1:
        raise AnytuneError("device_map spreads one process's model over the GPUs, so start it without a launcher")
    model, _ = load_for_inference(checkpoint, overrides, strict=True)
    notes = kernel_notes(model)
    if notes:
        log.info(kernels_line(notes))
    if folds:
        model.fold_adapters()
    if device_map:
        model.spread(device_map)
    return Predictor(model, ranks or Ranks(find_device()))


def _as_row(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    return prompt if isinstance(prompt, Mapping) else {"messages": prompt}
