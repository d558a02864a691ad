"""DeepSpeedAgent: the engine, the training step, logging, the census, checkpoints and prediction, around a model."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal, Self, overload

from torch import nn
from tqdm import tqdm

from anytune.agent.arguments import Arguments, resolve_custom_model_options, resolve_options
from anytune.agent.census import Census, count_parameters
from anytune.agent.checkpointer import Checkpointer, TrainState
from anytune.agent.checkpoints.delta import Baseline, Delta
from anytune.agent.checkpoints.reading import find_checkpoint
from anytune.agent.checkpoints.run_folder import refuse_if_locked
from anytune.agent.checkpoints.writing import write_checkpoint
from anytune.agent.dataloader import ALL_ROWS_BAD, BadRows, DataLoader, LoadedBatch, holds_rows
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.failures import checked_barrier, failing_together
from anytune.agent.distributed.launch import DTYPES, find_device, init_distributed
from anytune.agent.distributed.random_state import fork_rng, seed_rank
from anytune.agent.engine.config import Supplied, configure
from anytune.agent.engine.optimizer import (
    UserOptimizer,
    UserScheduler,
    checked_user_optimizer,
    peak_lr,
    plan_optimization,
)
from anytune.agent.engine.optimizer_state import OptimizerState
from anytune.agent.engine.out_of_memory import explain_out_of_memory
from anytune.agent.engine.startup import start_engine
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.hooks.base import Hook, Requests, Run
from anytune.agent.hooks.runner import HookRunner, assemble_hooks, configured_hooks
from anytune.agent.inference.predictor import Predictor, Prompt, load_for_inference
from anytune.agent.inference.questions import usual_questions
from anytune.agent.logs.progress import Progress, advance, print_or_warn
from anytune.agent.objectives.choice import build_objective, check_objective
from anytune.agent.preflight import calibration, checks
from anytune.agent.run_plan import RunPlan, plan_run
from anytune.agent.step import Update, learning_rates, skip_step
from anytune.console import log, progress_bar
from anytune.data.prefetch import worker_count
from anytune.errors import AnytuneError
from anytune.io.background import BackgroundWriter
from anytune.io.paths import StoragePath
from anytune.models.custom import LOSS, CustomBatch, as_tunable
from anytune.models.inventory import named_tensors
from anytune.models.loading.device_map import read_device_map
from anytune.models.protocol import Reply, TunableModel
from anytune.options import Precision, TrainOptions

PathLike = str | os.PathLike[str]
_ONLY_IN_FIT = ("save_steps", "save_epochs", "keep_last", "val_data", "val_split", "hooks", "hub_repo", "wandb_project")


class DeepSpeedAgent:
    """Trains a model on a DeepSpeed engine. With several ranks, each makes an agent and calls the same methods."""

    def __init__(
        self,
        model: nn.Module,
        args: Arguments | RunPlan,
        *,
        optimizer: UserOptimizer | None = None,
        scheduler: UserScheduler | None = None,
        mpu: Any = None,
    ) -> None:
        """`args` is a `TrainOptions`, or a dict with the flags' names. Any `data` is checked here.

        `optimizer` is one, or a function of the parameter groups. `scheduler` is one, or a function of the optimizer.
        """
        with failing_together():
            if isinstance(args, RunPlan):  # `anytune train` plans before it loads any weights
                options = args.options
            elif isinstance(model, TunableModel):
                options = resolve_options(args)
            else:
                options = resolve_custom_model_options(args)
            self.args = options if isinstance(args, RunPlan) else args
            self._model = model = as_tunable(model, options)
            self.model: Any = model.root  # for a custom model, the user's module without its adapter
            checks.check_model(model, options)
            check_objective(model, options)
            self._configured_hooks = configured_hooks(options)
            if optimizer is not None:
                optimizer = checked_user_optimizer(optimizer, model.to(find_device()), options)
            supplied = Supplied(peak_lr(optimizer.param_groups[0]) if optimizer else None, scheduler is not None)
            self._plan = plan = args if isinstance(args, RunPlan) else plan_run(options, supplied, mpu)

            self._ranks = ranks = init_distributed(mpu)
            self._state, writer = TrainState(), BackgroundWriter()
            self._progress = Progress(plan, self._state, ranks, writer)
            self._bad_rows = BadRows(options.skip_bad_rows, ranks, self._progress.list_bad_rows)
            self._data_check = checks.DataCheck(model, plan, ranks, self._bad_rows)
            resumed = plan.take_resumed(ranks)
            if options.skip_bad_rows and not resumed:
                self._data_check.prepare()  # before the engine, since skipped rows shorten the schedule

            # The number of rows gives total_num_steps and warmup_num_steps. `configure` (engine/config.py) patches
            # them into the scheduler of `settings.config`, which is the DeepSpeed config that the engine gets.
            settings = configure(plan.ds_config, options, plan.data.rows, plan.hardware, supplied)
            settings.end_after_plateau(plan.settings.plateau_step)  # with epochs auto, a resumed run may know its end
            plan.settings = settings
            self._start_engine(optimizer, scheduler, mpu, writer)

            # The objective makes the loss. To add one, subclass `Objective` in objectives/, and choose it there.
            self._objective = build_objective(model, plan.options, ranks, self.ds_engine, settings.zero_stage)
            self._checkpointer.objective, self._progress.take_examples = self._objective, self._objective.take_examples
            self._dataloader = DataLoader(model, self._objective, plan, ranks, self._bad_rows)
            self._forward = model.bind(self.ds_engine, ranks.device, DTYPES[settings.precision])
            self._predictor = Predictor(model, ranks, synced_ranks=settings.zero_stage == 3 and ranks.dp_size > 1)
            self._update: Update | None = None  # kept while an update is incomplete, or after it has failed
            self._fit_batch: LoadedBatch | None = None  # while fit is calling train_model
            self._metrics: dict[str, float] = {}
            self._requests = Requests(ranks)

            if resumed:
                self._checkpointer.resume(resumed)
                with fork_rng(ranks.device):
                    self._data_check.prepare_remaining(self.step)
            else:
                self._start_new_run()
            model.questions = {**model.questions, **usual_questions(plan.data, model.input_modalities)}

    def fit(self, hooks: Sequence[Hook] = ()) -> None:
        """Trains on `data` to the end of the schedule, with `hooks` beside those that the options ask for."""
        self._require_engine()
        self._requests = requests = Requests(self._ranks)
        plan, is_overridden = self._plan, getattr(self.train_model, "__func__", None) is not _OWN_TRAIN_MODEL
        if not plan.data:
            raise AnytuneError("fit needs the data option; without it, call train_model from a loop of your own")
        # failing_together is innermost, so that other ranks hear of a failure before this one waits for its writes.
        with requests.deferring_signals(), ExitStack() as stack, failing_together():
            runner = self._start_hooks(hooks if isinstance(hooks, Sequence) else [hooks], stack)
            stack.callback(self._model.flush_caches)
            batches = self._dataloader.batches(self.step, self._state.cursor, may_be_edited=is_overridden)
            stack.callback(batches.close)
            self._progress.announce()
            with runner.recovery.saving_on_failure():
                runner.before_run()
                with progress_bar(plan.settings.known_steps, "training", "step", initial=self.step) as bar:
                    while self.step < plan.settings.total_steps and not requests.stop:
                        runner.before_step()
                        batch = next(batches)
                        updating = runner.recovery.updating(self.ds_engine, lambda: self._update is not None)
                        with updating, self._counting_one_step(batch, bar):
                            self.train_model(batch, self.step, bar)
                        runner.after_step(self._metrics)
            runner.after_run()
            if self._progress.files:
                self._progress.files.count_bad_rows()
            self._checkpointer.wait()
            requests.agree()
        requests.raise_if_signalled(self.step, has_save_path=bool(plan.options.save_path))

    def train_model(self, batch: Any, current_step: int = 0, pbar: tqdm | None = None) -> float:
        """Runs forward, backward and step on this rank's part of one update. Returns the token accuracy in percent.

        `batch` is a sequence of rows. For a custom model it may be whatever that takes, and is then one micro-batch.
        `fit` calls this once for each update. The agent counts updates itself, so `current_step` changes nothing.
        """
        engine = self._require_engine()
        is_rows = self._model.accepts_rows and holds_rows(batch)
        is_raw = self._model.accepts_raw_batches and not is_rows  # it goes to a custom model's forward as it is
        with failing_together():
            update = self._begin_update(batch, is_raw)
            can_rerun = not self._model.accepts_raw_batches  # that would update a custom model's batch norm twice
            with self._predictor.using_model(training=True), update.running():
                while update.waiting:
                    micro_batch = update.waiting.popleft()
                    engine.set_gradient_accumulation_boundary(update.remaining == 1)
                    with update.timing("forward"):
                        output = self._objective(self._forward, micro_batch)  # the loss terms, as sums
                        loss = update.add(micro_batch, output)  # divided by their counts over the whole update
                    with update.timing("backward"):
                        engine.backward(loss, scale_wrt_gas=False)
                    del output, loss  # their graph would stay alive through the next forward pass, and raise its peak

                    if update.remaining == 0:
                        with update.timing("optimizer"):
                            if update.can_step():
                                with update.stepping():  # GRPO may make several updates from one batch
                                    engine.step()
                        if can_rerun:
                            update.retry_after_overflow()  # in fp16
                if update.remaining == 0:
                    update.finish(self._forward, self._requests.all_gather_object, retries_rows=can_rerun)

            metrics = update.latest.metrics(self._ranks) if is_raw else update.metrics
            advance(pbar, metrics)
            if update.remaining == 0:
                self._end_update(update.metrics, update.rank_metrics, update.fault)
        return metrics.get("accuracy", math.nan)

    def save_model(self, path: PathLike, current_step: int | None = None) -> None:
        """Writes one checkpoint folder at `path`, and returns once it is complete."""
        folder, step = StoragePath.of(path), self.step if current_step is None else current_step
        with self._failing_together():
            if self.ds_engine is not None:
                checked_barrier("save_model")
                self._progress.upload()
            self._checkpointer.save(step, lambda snapshot: write_checkpoint(folder, snapshot))
            self._checkpointer.wait()

    def load_parameters(self, path: PathLike, *, strict: bool = True) -> list[str]:
        """Loads a checkpoint or a .pt file, and returns the tensors' names. Without `strict`, a mismatch only warns."""
        with self._failing_together(), self._predictor.using_model(training=False):
            names = self._checkpointer.delta.load_from(path, strict, untouched=self.step == 0)
            if self.ds_engine is not None and self.step == 0:
                self._objective.restart()
            return names

    def print_model_parameters(self) -> Census:
        """Prints the parameter census on rank 0, and returns it."""
        census = count_parameters(self._model)
        if self._ranks.rank == 0:
            print_or_warn(str(census))
        return census

    @overload
    def predict(self, prompt: Prompt, *, stream: Literal[True], **settings: Any) -> Iterator[Any]: ...

    @overload
    def predict(self, prompt: str | Mapping[str, Any], **settings: Any) -> Reply: ...

    @overload
    def predict(self, prompt: Any = None, **settings: Any) -> Any: ...

    def predict(self, prompt: Any = None, **settings: Any) -> Any:
        """Answers a text, a list of messages or a row; a list of those gives a list of replies.

        `settings` are `images`, `audios`, `videos`, `batch_size`, `stream` and the flags of `anytune predict`. A stream
        yields the text in pieces, and then the media. Under ZeRO-3, every rank must call it with as many prompts.
        A custom model's own `generate` is called with the prompt and settings, or with `args` if there is no prompt.
        """
        if self._model.generates_replies:
            return self._predictor.predict(prompt, settings)
        if prompt is None:
            return self._predictor.call_generate(self.args, settings, dtype=None)
        precision = "fp32" if self.ds_engine is None else self._plan.settings.precision
        return self._predictor.call_generate(prompt, settings, DTYPES[precision])

    @classmethod
    def from_checkpoint(
        cls,
        path: PathLike,
        *,
        model: nn.Module | str | None = None,
        llm: PathLike | None = None,
        encoders: Mapping[str, PathLike] | None = None,
        decoders: Mapping[str, PathLike] | None = None,
        retrieval_encoder: PathLike | None = None,
        precision: Precision | None = None,
        trust_remote_code: bool = False,
        strict: bool = True,
        kernels: bool = True,
        device_map: str | Mapping[str, Any] | None = None,
        quantize: Literal["nf4", "fp4"] | None = None,
    ) -> Self:
        """Returns an agent for prediction, with no engine. `model`, `llm` and so on override the checkpoint's."""
        checkpoint, ranks = find_checkpoint(path), Ranks(find_device())
        device_map = device_map and read_device_map(device_map)
        if model is None or isinstance(model, str):
            overrides: dict[str, Any] = {"model": model, "llm": llm, "encoders": encoders, "decoders": decoders}
            overrides |= {"retrieval_encoder": retrieval_encoder, "precision": precision, "kernels": kernels}
            overrides |= {"trust_remote_code": trust_remote_code, "device_map": device_map, "quantize": quantize}
            built, delta = load_for_inference(checkpoint, overrides, strict)
        elif quantize:
            raise AnytuneError("quantize is for a composed or native model, and this is a custom one")
        else:
            built = as_tunable(model, TrainOptions()).to(ranks.device)
            delta = Delta(built, None, ranks, Baseline(built, ()))
            delta.load(checkpoint, strict, untouched=True)
        if device_map:
            built.spread(device_map)

        agent = cls.__new__(cls)
        agent.args, agent.model, agent.ds_engine, agent.optimizer = {}, built.root, None, None
        agent._model, agent._ranks, agent._predictor = built, ranks, Predictor(built, ranks)
        agent._state = TrainState(checkpoint.manifest.step)
        agent._checkpointer = Checkpointer(delta, agent._state, ranks, BackgroundWriter())
        return agent

    @property
    def step(self) -> int:
        """Updates done, including those before a resume."""
        return self._state.step

    @explain_out_of_memory("starting the engine")
    def _start_engine(self, optimizer: Any, scheduler: Any, mpu: Any, writer: BackgroundWriter) -> None:
        plan, ranks, model = self._plan, self._ranks, self._model.to(self._ranks.device)
        checks.check_shards(model, ranks)
        if plan.options.activation_checkpointing:
            model.checkpoint_activations()
        optimization = plan_optimization(model, plan.options, plan.settings, optimizer, scheduler)
        tensors, baseline = named_tensors(model), Baseline(model, plan.options.keep_frozen)
        self.ds_engine: Any = start_engine(model, plan.settings, optimization, mpu, plan.options.ds_config_path)
        self.optimizer = self.ds_engine.optimizer

        delta = Delta(model, self.ds_engine, ranks, baseline)
        trained = {entry.tensor: name for name, entry in tensors.items() if entry.tensor.requires_grad}
        optimizer_state = OptimizerState(self.ds_engine, ranks, trained)
        self._checkpointer = Checkpointer(delta, self._state, ranks, writer, plan, optimizer_state)

    def _start_new_run(self) -> None:
        options, data, delta = self._plan.options, self._plan.data, self._checkpointer.delta
        if options.init_from:
            delta.load_from(options.init_from, options.init_strict, untouched=True)
        idle = self._data_check.prepare()
        calibration.check_readouts(self._model, self._plan)
        if data:
            delta.idle = checks.report_idle(self._model, idle, data.is_streamed)
            fresh = delta.uncalibrated()
            calibration.report_new_projectors(self._model, fresh - delta.idle, self._plan)
            calibration.Calibration(self._model, self._plan, self._ranks, self._data_check).run(fresh, delta.idle)
        seed_rank(options.seed, 0, self._ranks)

    def _start_hooks(self, hooks: Sequence[Hook], stack: ExitStack) -> HookRunner:
        plan, settings, requests = self._plan, self._plan.settings, self._requests
        sizes = settings.batch_size, settings.micro_batch_size, settings.micro_batch_tokens
        workers = worker_count(plan.options.workers)
        evaluator = LossEvaluator(self._predictor, self._objective, self._forward, *sizes, workers, plan.options.seed)
        hooks = [*self._configured_hooks, *hooks]
        named = assemble_hooks(hooks, plan, evaluator, self._bad_rows, self._progress, self._checkpointer, requests)
        stack.enter_context(self._checkpointer.tracking(named))
        for hook in named.values():
            if isinstance(hook, AbstractContextManager):
                stack.enter_context(hook)
        run = Run(self, plan, self._state, self._ranks.rank, requests)
        return HookRunner(named, run, requests, self._state, self._progress, self._ranks)

    @contextmanager
    def _counting_one_step(self, batch: LoadedBatch, bar: tqdm) -> Iterator[None]:
        """Advances the step and the schedule by one, even if a subclass's `train_model` makes no update."""
        engine, step, engine_steps = self.ds_engine, self.step, self.ds_engine.global_steps
        self._start_step()
        engine.set_gradient_accumulation_boundary(True)  # for a subclass that calls the engine itself
        rates, self._fit_batch = learning_rates(engine), batch
        try:
            yield
            if self._update or self.step > step + 1 or engine.global_steps > engine_steps + 1:
                raise AnytuneError("fit counts one update for each call of train_model, which must make one or none")
            if self.step == step:  # the subclass skipped this batch, or ran the engine itself
                if engine.global_steps == engine_steps:
                    skip_step(engine)
                self._end_update({"loss": math.nan, **rates}, {}, fault=None)
        finally:
            self._fit_batch = None
        bar.total = self._plan.settings.known_steps
        bar.update(self.step - bar.n)

    def _start_step(self) -> None:
        options, groups = self._plan.options, self.ds_engine.optimizer.param_groups
        if self.step >= self._plan.settings.total_steps and not any(group["lr"] for group in groups):
            raise AnytuneError(f"the schedule ended at step {self.step}, and the learning rate is 0; raise total_steps")
        if not (self._checkpointer.is_tracking_hooks or self._progress.has_started):
            unused = [name for name in _ONLY_IN_FIT if getattr(options, name)]
            if options.augment > 1:
                unused.append("augment")
            if unused:
                log.warning(f"only fit heeds {', '.join(unused)}; a loop of your own saves with save_model")
            self._ranks.on_rank_zero(lambda: refuse_if_locked(options.save_path))
        self._progress.start()
        self._model.noise_seed = zlib.crc32(f"{options.seed} {self.step}".encode())

    def _begin_update(self, batch: Any, is_raw: bool) -> Update:
        """Returns the update that `batch` belongs to, with its micro-batches waiting."""
        engine, settings, ranks = self.ds_engine, self._plan.settings, self._ranks
        if self._update and self._update.has_failed:
            raise AnytuneError("an earlier update failed midway; save the model, and go on in a new agent with resume")
        if self._update and not is_raw:
            raise AnytuneError("an update from batches of your own is under way; finish it before you give rows")
        self._start_step()

        if is_raw:
            calls = settings.calls_per_update
            if self._update is None:
                self._update = Update(engine, settings, ranks, self._objective, {LOSS: calls * ranks.dp_size}, calls)
            origin = f"batch {calls - self._update.remaining + 1} of the step"
            if ranks.world_size > 1:
                origin += f" on rank {ranks.rank}"
            self._update.waiting.append(CustomBatch(batch, [origin]))
            return self._update

        loaded = self._dataloader.load(batch, self.step + 1, self._fit_batch)
        if loaded.micro_batches and self._plan.options.objective != "supervised":
            with self._predictor.using_model(training=False):
                loaded = self._dataloader.complete(loaded, self._forward, self.step)
        count = len(loaded.micro_batches)
        if not count and not loaded.has_bad_rows and self._fit_batch is None:  # otherwise it is a skipped step
            raise AnytuneError("the batch holds nothing to learn from, on any rank")
        self._update = Update(engine, settings, ranks, self._objective, loaded.counts, count, loaded)
        self._update.waiting.extend(loaded.micro_batches)
        if loaded.has_bad_rows and not count:
            self._update.fault = ALL_ROWS_BAD
        return self._update

    def _end_update(self, metrics: dict[str, float], rank_metrics: dict[str, float], fault: str | None) -> None:
        state, self._update = self._state, None
        if self._fit_batch is not None:
            state.cursor = self._fit_batch.cursor
        state.count_step(fault, self._plan.options.max_skipped_steps)

        if state.step == 1:
            metrics["time/preparing"] = self._data_check.preparing_seconds
        self._metrics, self._progress.rank_metrics = metrics, rank_metrics
        if self._fit_batch is None:  # in fit, a hook logs them, once other hooks have added theirs
            self._progress.log_step(metrics)

    def _require_engine(self) -> Any:
        if self.ds_engine is None:
            raise AnytuneError("an agent from a checkpoint has no engine; to train on, make one with init_from")
        return self.ds_engine

    def _failing_together(self) -> AbstractContextManager[None]:
        return nullcontext() if self.ds_engine is None else failing_together()


_OWN_TRAIN_MODEL = DeepSpeedAgent.train_model
