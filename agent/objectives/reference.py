"""The reference of DPO and GRPO: the model as the run started, with no second copy of the frozen LM."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anytune.agent.distributed.collectives import Ranks
from anytune.agent.engine.startup import exchange_tensors, full_shape, working_copies
from anytune.errors import AnytuneError
from anytune.models.inventory import named_tensors
from anytune.models.processing.batch import Example, TokenBatch
from anytune.models.protocol import Forward, TunableModel


class Reference:
    """Keeps the first values of the weights that train, and exchanges them for the present ones when it is asked."""

    def __init__(self, model: TunableModel, engine: Any = None) -> None:
        entries = {name: entry for name, entry in named_tensors(model).items() if entry.tensor.requires_grad}
        self._engine, self._tensors = engine, {name: entry.tensor for name, entry in entries.items()}
        self.includes_lm = any(entry.component.kind == "lm" for entry in entries.values())
        self.weights: dict[str, Tensor] | None = None
        """None until it is first used, and empty if the run keeps only what the reference has computed."""
        self._is_current = False

    @property
    def nbytes(self) -> int:
        """The size of the weights that it keeps, or will."""
        if self.weights == {}:
            return 0
        return sum(full_shape(tensor).numel() * tensor.element_size() for tensor in self._tensors.values())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        if weights and weights.keys() != self._tensors.keys():
            raise AnytuneError("the checkpoint's reference has other tensors than those that train")
        self.weights = {
            name: self._placed(value.to(self._tensors[name].dtype, copy=True)) for name, value in weights.items()
        }

    @contextmanager
    def without_weights(self) -> Iterator[None]:
        """Inside, the model has not been updated yet, and is its own reference. Afterwards there is none to run."""
        self.weights, self._is_current = {}, True
        try:
            yield
        finally:
            self._is_current = False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the model is as the run started. Every rank must enter it, between two updates."""
        if self.weights is None:  # no update is made without the reference, so there has been none
            self.weights = {name: self._placed(value) for name, value in working_copies(self._engine, self._tensors)}
            yield
        elif self._is_current:
            yield
        elif self.weights:
            exchange_tensors(self._engine, self._tensors, self.weights)
            try:
                yield
            finally:
                exchange_tensors(self._engine, self._tensors, self.weights)
        else:
            raise AnytuneError(
                "the reference is gone, and was not run on all of these rows: when lm trains, it is run before step 1 "
                "on the rows that the run is to read, with its options. To train on others, start a run with init_from"
            )

    def _placed(self, value: Tensor) -> Tensor:
        return value.cpu() if self.includes_lm else value.to(next(iter(self._tensors.values())).device)


class RememberedLogprobs:
    """The reference's summed log-probability of each example. It is computed once, and every rank knows it."""

    def __init__(self, reference: Reference, ranks: Ranks) -> None:
        self._reference, self._ranks = reference, ranks
        self._values: dict[int, float] = {}

    @staticmethod
    def key_of(example: Example) -> int:
        """Returns what an example's `payload` must be."""
        facts = [(one.ids, one.targets, [span.key for span in one.media]) for one in example.sequences]
        return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), signed=True)

    def of(self, batch: TokenBatch) -> list[float]:
        return [self._values[example.payload] for example in batch.examples]

    def compute_missing(self, model: Forward, micro_batches: Sequence[TokenBatch]) -> None:
        """Every rank must call it with as many micro-batches."""
        lacking = [any(one.payload not in self._values for one in batch.examples) for batch in micro_batches]
        are_run = self._ranks.all_gather(lacking).any(dim=0).tolist()
        batches = [batch for batch, is_run in zip(micro_batches, are_run, strict=True) if is_run]
        if not batches:
            return
        with self._reference.in_place():
            logprobs = torch.cat([model(batch).sequence_logprobs() for batch in batches]).tolist()
        keys = [example.payload for batch in batches for example in batch.examples]
        for found in self._ranks.all_gather_object(list(zip(keys, logprobs, strict=True))):
            for key, value in found:
                self._values.setdefault(key, value)

    def state_dict(self) -> dict[str, Any]:
        keys = torch.tensor(list(self._values), dtype=torch.int64)
        return {"keys": keys, "logprobs": torch.tensor(list(self._values.values()), dtype=torch.float32)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values = dict(zip(state["keys"].tolist(), state["logprobs"].tolist(), strict=True)) if state else {}
