"""Saves, loads and resumes a run: the delta, the optimizer's state, the position in the data and the random state."""

import json
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from anytune.agent.checkpoints.delta import Delta
from anytune.agent.checkpoints.disk_space import checkpoint_bytes
from anytune.agent.checkpoints.manifest import tensor_file
from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.checkpoints.tensor_files import TensorFile, tensor_files
from anytune.agent.checkpoints.writing import Snapshot
from anytune.agent.dataloader import ALL_ROWS_BAD, BadData
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.random_state import get_rng_state, seed_rank, set_rng_state
from anytune.agent.engine.optimizer_state import OptimizerState
from anytune.agent.engine.partitions import Partition
from anytune.agent.objectives.base import Objective
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.errors import AnytuneError
from anytune.io.background import BackgroundWriter, Pipe
from anytune.io.paths import StoragePath

_RNG_FILE = tensor_file("resume-random")
REFERENCE = "reference"
_SAME_MODEL = "Resume with the model options of that run, or start a new run from its weights with init_from."
_JSON_KEY = "json"


class UnfinishedStep(TypedDict):
    """A step whose update is made, and whose hooks a failure cut short. A resumed run calls the rest."""

    done: list[str]
    metrics: dict[str, float]
    wants_save: bool


@dataclass
class TrainState:
    step: int = 0
    """Updates done, including skipped ones. With the seed, it gives the position in the data."""
    cursor: list[Any] | None = None
    """The position in a stream."""
    skipped_in_a_row: int = 0
    hooks: dict[str, Any] = field(default_factory=dict)
    unfinished: UnfinishedStep | None = None

    def count_step(self, fault: str | None, max_skipped_steps: int) -> None:
        """Counts an update, which was skipped if it has a `fault`. Raises after too many of those in a row."""
        self.step, self.unfinished = self.step + 1, None
        if not fault:
            self.skipped_in_a_row = 0
            return
        self.skipped_in_a_row += 1
        log.warning(f"step {self.step} is skipped: {fault}")
        if self.skipped_in_a_row >= max_skipped_steps:
            error = BadData if fault == ALL_ROWS_BAD else AnytuneError
            raise error(
                f"{self.skipped_in_a_row} steps in a row were skipped, up to step {self.step}: {fault}. "
                "Fix those rows, or try a lower lr or another precision; max_skipped_steps sets this limit"
            )


class Checkpointer:
    """Every rank makes one, and calls the same methods. An agent with no engine has no plan and no optimizer."""

    def __init__(
        self,
        delta: Delta,
        state: TrainState,
        ranks: Ranks,
        writer: BackgroundWriter,
        plan: RunPlan | None = None,
        optimizer: OptimizerState | None = None,
    ) -> None:
        self.delta, self.state, self.writer = delta, state, writer
        self._ranks, self._plan, self._optimizer = ranks, plan, optimizer
        self._hooks: Mapping[str, Any] = {}
        self.objective: Objective | None = None
        self.run_id: str | None = uuid.uuid4().hex
        self.latest: StoragePath | None = None
        """The checkpoint of this run that was last resumed or saved."""
        if plan and optimizer and plan.options.save_resume_state:
            optimizer.check_portable()

    def checkpoint_bytes(self) -> int:
        """Returns the size that a checkpoint will have. One rank may call it alone."""
        reference = self.objective and self.objective.reference
        size = reference.nbytes if reference else 0
        if self._optimizer and self._plan and self._plan.options.save_resume_state:
            return size + checkpoint_bytes(self.delta, self._optimizer.optimizer)
        return size + checkpoint_bytes(self.delta, None)

    def save(self, step: int, write: Callable[[Snapshot], None], hook_states: Mapping[str, Any] | None = None) -> None:
        """Gathers a checkpoint labelled `step` to rank 0, where a background thread passes it to `write`.

        It returns once the rest of the checkpoint fits in one shard, which for a small one is without any wait.
        `hook_states` are saved in place of the present states of those hooks.
        """
        plan, ranks = self._plan, self._ranks
        manifest, files = self.delta.files(step)
        small_files = ranks.run_together(self.delta.assets)
        if plan:
            epoch = step / plan.steps_per_epoch if plan.data.rows else None
            about_run = {"epoch": epoch, "run_id": self.run_id, "run": plan.record(), "reading": plan.reading()}
            manifest = manifest.model_copy(update=about_run)
        reference = self.objective and self.objective.reference
        if reference and reference.weights:  # evaluation needs it too
            files += tensor_files(REFERENCE, reference.weights, ranks)
        if plan and plan.options.save_resume_state:
            files += self._resume_files(hook_states or {})
            small_files[_RNG_FILE] = self._rng_file()

        size = sum(file.data_bytes for file in files) + sum(map(len, small_files.values()))
        if self.writer.is_crowded(size=size):
            log.warning("storage is slower than checkpoints are made, so training waits for it; save less often")
        self._wait_for_room(size)

        pipe = Pipe()
        with pipe:
            if ranks.rank == 0:
                self.writer.submit(lambda: write(Snapshot(manifest, pipe)), pipe)
            for name, content in small_files.items():
                pipe.put((name, content))
            for file in files:
                for piece in file.gather(ranks):
                    pipe.put(piece)
                    self._wait_for_room(0)

    def _wait_for_room(self, size: int) -> None:
        """Raises on every rank if a write has failed."""
        self._ranks.wait_while(partial(self.writer.is_crowded, size=size))
        self._ranks.run_together(self.writer.check)

    def wait(self) -> None:
        """Returns once all background writes have finished, and raises on every rank if one failed."""
        self._ranks.wait_while(self.writer.is_busy)
        self._ranks.run_together(self.writer.check)

    def _resume_files(self, hook_states: Mapping[str, Any]) -> list[TensorFile]:
        optimizer, ranks = self._optimizer, self._ranks
        assert optimizer
        self._collect_hook_states(hook_states)
        state = {"state": vars(self.state)}
        if self.objective and self.objective.state_dict():
            state["objective"] = self.objective.state_dict()
        tensors = ranks.run_together(lambda: pack(state | {"optimizer": optimizer.read()}))
        return tensor_files("resume", tensors, ranks)

    def _rng_file(self) -> bytes:
        """On rank 0, it holds the random state of every rank."""
        gathered = self._ranks.gather_tensors(pack(get_rng_state(self._ranks.device)))
        return save(pack([unpack(packed) for packed in gathered if packed]))

    def resume(self, checkpoint: Checkpoint) -> None:
        assert self._plan
        assert self._optimizer
        ranks, delta, manifest = self._ranks, self.delta, checkpoint.manifest
        delta.load(checkpoint, strict=True, untouched=True, remedy=_SAME_MODEL)
        *delta.stages, this_stage = delta.stages
        delta.idle = manifest.components.keys() - set(this_stage.trained)
        trained = {name for name, record in manifest.shards[ranks.tp_rank].items() if record.trainable}
        changed = min(trained ^ set(self._optimizer.names.values()), default=None)
        if changed:
            change = "trained, and now is frozen" if changed in trained else "was frozen, and now trains"
            raise AnytuneError(f"cannot resume {checkpoint}: {changed} {change}. {_SAME_MODEL}")

        names = tensor_file("resume", ranks.tp_rank), _RNG_FILE
        saved, rng_states = (unpack(load_file(checkpoint.fetch(names) / name)) for name in names)
        vars(self.state).update(saved["state"])  # in place, as other parts of the agent read it
        self.latest, self.run_id = checkpoint.place, manifest.run_id
        self._optimizer.write(saved["optimizer"], self.state.step)
        if self.objective:
            self.objective.load_state_dict(saved.get("objective", {}))
            if self.objective.reference and self.state.step > self.state.skipped_in_a_row:  # it has been updated
                self.objective.reference.load(reference_weights(checkpoint))
        seed_rank(self._plan.options.seed, self.state.step, ranks)
        if len(rng_states) == ranks.world_size:
            set_rng_state(rng_states[ranks.rank], ranks.device)
        log.info(f"resuming from {checkpoint}, at step {self.state.step} of {self._plan.settings.total_steps}")

    @contextmanager
    def tracking(self, hooks: Mapping[str, Any]) -> Iterator[None]:
        """Inside, checkpoints hold the `state_dict` of each hook. Afterwards those are kept for the next `fit`."""
        self._hooks = hooks
        try:
            self.check_hook_states()
            yield
            self._collect_hook_states({})
        finally:
            self._hooks = {}

    @property
    def is_tracking_hooks(self) -> bool:
        return bool(self._hooks)

    def check_hook_states(self) -> None:
        """Raises if the state of a hook cannot be serialized."""
        for name, hook in self._hooks.items():
            pack(hook.state_dict(), f"{name}.state_dict()")

    def _collect_hook_states(self, given: Mapping[str, Any]) -> None:
        present = {name: hook.state_dict() for name, hook in self._hooks.items() if name not in given}
        states = {**self.state.hooks, **present, **given}
        self.state.hooks = {name: state for name, state in states.items() if state}


def reference_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns the first values of the weights that its run trained, or nothing if the run did not keep them."""
    name = tensor_file(REFERENCE)
    return load_file(checkpoint.fetch([name]) / name) if name in checkpoint.manifest.files else {}


def pack(state: Any, name: str = "") -> dict[str, Any]:
    """Flattens nested `state` for safetensors: its tensors and partitions, and the rest as JSON in one more tensor.

    Nothing is pickled, and no tensor is copied. `name` prefixes the keys, and the paths in errors.
    """
    tensors: dict[str, Tensor | Partition] = {}
    text = json.dumps(_encode(state, name, tensors))
    return tensors | {_JSON_KEY: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def _encode(value: Any, path: str, tensors: dict[str, Tensor | Partition]) -> Any:
    """Returns `value` in JSON's types, with a `$` tag for those that JSON lacks. Adds its tensors to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor | Partition | np.ndarray):
        key = f"{path}#{len(tensors)}" if path in tensors else path
        if isinstance(value, np.ndarray):
            tensors[key] = torch.from_numpy(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
            return {"$array": key}
        tensors[key] = value
        return {"$tensor": key}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, list | tuple | set):
        items = [_encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {"$set" if isinstance(value, set) else "$tuple": items}
    if isinstance(value, dict):
        pairs = [[_encode(key, path, tensors), _encode(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return dict(pairs)
        return {"$dict": pairs}
    if value is None or isinstance(value, str | int | float):
        return value
    remedy = "use numbers, text, tensors and arrays, in lists and dicts"
    raise AnytuneError(f"{path} is a {type(value).__name__}, which a checkpoint cannot hold; {remedy}")


def unpack(tensors: dict[str, Tensor]) -> Any:
    decoders: dict[str, Any] = {"$float": float, "$tuple": tuple, "$set": set, "$dict": dict}
    decoders |= {"$tensor": lambda key: tensors[key], "$array": lambda key: tensors[key].numpy().copy()}

    def decode(node: dict[str, Any]) -> Any:
        tag = next(iter(node), "")
        return decoders[tag](node[tag]) if tag in decoders else node

    return json.loads(tensors[_JSON_KEY].numpy().tobytes(), object_hook=decode)
