"""DeepSpeedAgent: the engine, the training step, logging, the census, checkpoints and prediction, around a model."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, overload

import torch
from tqdm import tqdm

from anytune.agent import preflight, storage
from anytune.agent.arguments import Arguments
from anytune.agent.census import Census, take_census
from anytune.agent.delta import Delta
from anytune.agent.engine import start_engine
from anytune.agent.factory import rebuild_model
from anytune.agent.manifest import find_checkpoint
from anytune.agent.plan import RunPlan, plan_run
from anytune.agent.progress import Progress
from anytune.agent.prompts import Prompt, read_prompts, streamed
from anytune.agent.ranks import Ranks, find_device
from anytune.agent.update import Stopwatch, run_update
from anytune.console import log, progress_bar
from anytune.data.order import updates
from anytune.data.rows import parse_row
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, plural
from anytune.models.protocol import Batch, Reply, TextListener, TunableModel
from anytune.options import MODALITIES, Precision, Sampling

PathLike = str | os.PathLike[str]


class DeepSpeedAgent:
    """Trains a model on a DeepSpeed engine. With several ranks, each makes an agent and calls the same methods."""

    def __init__(self, model: TunableModel, args: Arguments | RunPlan) -> None:
        """`args` is a `TrainOptions`, or a dict with the flags' names. Any `data` is checked here."""
        plan = args if isinstance(args, RunPlan) else plan_run(args)
        preflight.check_model(model, plan.options)
        options, ranks = plan.options, Ranks.join()
        replicated = [module for part in model.components() if part.replicated for module in part.modules]
        engine = start_engine(model.to(ranks.device), replicated, plan.settings, options.ds_config_path)
        self._attach(model, engine, ranks, plan)
        if options.init_from:
            self.load_parameters(options.init_from, strict=options.init_strict)
        if plan.samples:
            preflight.check_rows(model, plan.samples, ranks)
            preflight.calibrate(model, plan.samples, self._delta.uncalibrated(), options.seed, ranks)
        torch.manual_seed(options.seed * ranks.size + ranks.rank)

    @classmethod
    def from_checkpoint(
        cls,
        path: PathLike,
        *,
        llm: PathLike | None = None,
        encoders: Mapping[str, PathLike] | None = None,
        precision: Precision | None = None,
        strict: bool = True,
    ) -> Self:
        """An agent for prediction, with no engine. `llm` and `encoders` say where base models have moved to."""
        folder = find_checkpoint(Path(path).expanduser())
        model = rebuild_model(folder, {"llm": llm, "encoders": encoders, "precision": precision})
        agent = cls.__new__(cls)
        agent._attach(model, None, Ranks(find_device()), None)
        agent.load_parameters(folder, strict=strict)
        return agent

    def _attach(self, model: TunableModel, engine: Any, ranks: Ranks, plan: RunPlan | None) -> None:
        self.model = model
        self.ds_engine = engine
        self.optimizer = engine.optimizer if engine else None
        self._ranks, self._run = ranks, plan
        self._delta = Delta(model, engine, ranks)
        self._progress = Progress(plan, ranks) if plan else None
        self._steps_done = 0
        self._busy = threading.Lock()  # a stream uses the model from a thread of its own

    def print_model_parameters(self) -> Census:
        """Prints the census, on one rank, and returns it."""
        census = take_census(self.model)
        if self._ranks.rank == 0:
            print(census, flush=True)
        return census

    def fit(self) -> None:
        """Trains on `data` to the end of the schedule, and saves checkpoints under `save_path` if that is set."""
        plan, _ = self._training()
        options, settings, ranks = plan.options, plan.settings, self._ranks
        if not plan.samples:
            raise AnytuneError("fit needs the data option; without it, call train_model from a loop of your own")
        if run_folder := options.save_path:
            ranks.on_first(lambda: storage.claim_run_folder(run_folder))
        log.info(
            f"training on {plural(len(plan.samples), 'row')}: {plural(settings.total_steps, 'step')} of "
            f"{settings.batch_size}, lr {settings.lr:g} after {settings.warmup_steps} to warm up; "
            f"{plural(ranks.size, f'{ranks.device.type} rank')}, ZeRO-{settings.zero_stage}, {settings.precision}"
        )
        order = updates(len(plan.samples), settings.batch_size, options.seed)
        with progress_bar(settings.total_steps, "training", "step", initial=self._steps_done) as bar:
            for indices in islice(order, self._steps_done, settings.total_steps):
                self.train_model([plan.samples[index] for index in ranks.share(indices)], pbar=bar)
                step = self._steps_done
                is_due = step == settings.total_steps or (options.save_steps and step % options.save_steps == 0)
                if options.save_path and is_due:
                    self._save_in_run(options.save_path / f"step-{step}")

    def _save_in_run(self, folder: Path) -> None:
        self.save_model(folder)
        self._ranks.on_first(lambda: storage.point_last_at(folder))
        log.info(f"saved {folder}")

    def train_model(self, batch: Batch | Sequence[Any], current_step: int = 0, pbar: tqdm | None = None) -> float:
        """Forward, backward and step on this rank's share of one update. Returns the token accuracy in percent.

        `batch` is a list of rows, or what the model's processor made of one. The agent counts updates itself, so
        `current_step` changes nothing.
        """
        plan, progress = self._training()
        if self._steps_done >= plan.settings.total_steps and "scheduler" not in plan.settings.config:
            raise AnytuneError(f"the schedule ended at step {self._steps_done}, and the rate is 0; raise total_steps")
        progress.start()
        watch = Stopwatch(self._ranks.device)
        with watch.timing("data"):
            processed = self._ranks.together(lambda: self._processed(batch, plan.options.media_root or Path()))
        with self._using_model(training=True):
            figures = run_update(self.ds_engine, processed, plan.settings, self._ranks, watch)
        self._steps_done += 1
        progress.record(self._steps_done, figures, pbar)
        return figures.get("accuracy", float("nan"))

    def _processed(self, batch: Batch | Sequence[Any], media_root: Path) -> Batch:
        if isinstance(batch, Batch):
            return batch
        if not isinstance(batch, list | tuple):
            raise AnytuneError(f"a batch should be a list of rows, not a {type(batch).__name__}")
        samples = [
            row if isinstance(row, Sample) else parse_row(row, f"row {number} of the batch", media_root)
            for number, row in enumerate(batch, 1)
        ]
        return self.model.processor(samples)

    def save_model(self, path: PathLike, current_step: int | None = None) -> None:
        """Makes `path` one checkpoint folder: the delta, the tokenizer, the LM's config and the manifest."""
        self._delta.save(Path(path).expanduser(), self._steps_done if current_step is None else current_step)

    def load_parameters(self, path: PathLike, *, strict: bool = True) -> None:
        """Loads a checkpoint's weights. Any misfit is an error, or with `strict=False` a warning."""
        with self._busy:
            self._delta.load(Path(path).expanduser(), strict, untouched=self._steps_done == 0)

    @overload
    def predict(self, prompt: Prompt, *, stream: Literal[True], **settings: Any) -> Iterator[str]: ...

    @overload
    def predict(self, prompt: str | Mapping[str, Any], **settings: Any) -> Reply: ...

    @overload
    def predict(self, prompt: Sequence[Prompt], **settings: Any) -> Any: ...

    def predict(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        images: Sequence[PathLike] = (),
        audios: Sequence[PathLike] = (),
        videos: Sequence[PathLike] = (),
        stream: bool = False,
        batch_size: int = 16,
        **settings: Any,
    ) -> Reply | list[Reply] | Iterator[str]:
        """Answers a text, a list of messages or a row; a list of those gives a list of replies.

        With `stream`, it yields the reply's text in pieces. `settings` are `max_new_tokens`, `temperature`, `top_p`,
        `top_k` and `seed`. Under ZeRO-3, every rank must call it, with the same number of prompts.
        """
        for slip in settings.keys() & set(MODALITIES):
            raise AnytuneError(f"unknown option {slip}; did you mean {slip}s=[...]?")
        sampling = Sampling(**settings)
        samples, is_batch = read_prompts(prompt, {"images": images, "audios": audios, "videos": videos})
        if stream and is_batch:
            raise AnytuneError("a stream answers one prompt, not a batch")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise AnytuneError(f"batch_size should be a positive whole number (got {batch_size!r})")
        if stream:
            return streamed(lambda listener: self._generate(samples, sampling, 1, listener))
        replies = self._generate(samples, sampling, batch_size)
        return replies if is_batch else replies[0]

    def _generate(
        self, samples: list[Sample], sampling: Sampling, batch_size: int, listener: TextListener | None = None
    ) -> list[Reply]:
        lockstep = self._run is not None and self._run.settings.zero_stage == 3 and self._ranks.size > 1
        devices = [self._ranks.device] if self._ranks.device.type == "cuda" else []
        replies: list[Reply] = []
        # A seed must not disturb the random state that training goes on with.
        with self._using_model(training=False), torch.random.fork_rng(devices, enabled=sampling.seed is not None):
            if sampling.seed is not None:
                torch.manual_seed(sampling.seed)
            if lockstep and len(set(self._ranks.gather((len(samples), batch_size)))) > 1:
                raise AnytuneError("under ZeRO-3, every rank must pass predict the same number of prompts")
            for start in range(0, len(samples), batch_size):
                replies += self.model.generate(samples[start : start + batch_size], sampling, lockstep, listener)
        return replies

    @contextmanager
    def _using_model(self, training: bool) -> Iterator[None]:
        with self._busy, torch.set_grad_enabled(training):
            if self._ranks.device.type == "cuda":
                torch.cuda.set_device(self._ranks.device)  # each thread has a current device of its own
            if self.model.training != training:
                self.model.train(training)
            yield

    def _training(self) -> tuple[RunPlan, Progress]:
        if self._run is None or self._progress is None:
            raise AnytuneError("an agent from a checkpoint has no engine; to train on, make one with init_from")
        return self._run, self._progress
