"""The options of a training run."""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from anytune.errors import AnytuneError
from anytune.io.hub import refuse_hub_outputs
from anytune.options import types as t
from anytune.options.base import Group, Options, option
from anytune.options.commands import Normalization
from anytune.options.objectives import ObjectiveOptions
from anytune.options.recipe import Recipe

MAX_ROW_BYTES = 2**28
MAX_NESTING = 64
_DEFAULT_VIEWS = 4
Precision = Literal["fp32", "bf16", "fp16"]
Column = Literal[
    "messages", "prompt", "input", "answer", "system", "image", "audio", "video", "chosen", "rejected", "transcript"
]


def _to_path_or_rows(data: Any) -> Any:
    if isinstance(data, str | PathLike):
        return str(t.reject_url(data))
    if isinstance(data, t.Rows):
        return data
    return t.Rows(data)


class DataSet(Options):
    """One entry of `data` or `val_data`, with the settings that apply to it alone."""

    data: Annotated[Any, BeforeValidator(_to_path_or_rows)]
    weight: t.Positive | None = None
    columns: dict[Column, t.Text] = {}
    media_root: t.DiskPath | None = None


def _is_data_set(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "data" in value or value.keys() <= {"path", *DataSet.model_fields}
    return isinstance(value, DataSet)


def _to_data_sets(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        value = [value]
    elif value and isinstance(value[0], Mapping) and not _is_data_set(value[0]):
        return [{"data": value}]  # the rows of one data set
    return [entry if _is_data_set(entry) else {"data": entry} for entry in value]


def _to_hook_spec(entry: Any) -> Any:
    if isinstance(entry, str):
        return {"class": str(entry)}
    if not isinstance(entry, dict) or not isinstance(entry.get("class"), str):
        raise ValueError("should each be file.py:Class, or `class` and its arguments; give hook objects to fit")
    return entry


def _parse_epochs(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        return TypeAdapter(t.Count).validate_python(value)
    except ValidationError:
        raise ValueError("should be a whole number greater than 0, or auto") from None


def _parse_views(value: Any) -> Any:
    views = {"true": _DEFAULT_VIEWS, "false": 1}.get(str(value).lower(), value)
    try:
        return TypeAdapter(t.Count).validate_python(views)
    except ValidationError:
        raise ValueError("should be true, false or a number of views from 1") from None


_Views = Annotated[int | bool, BeforeValidator(_parse_views)]
_Epochs = Annotated[int | Literal["auto"], BeforeValidator(_parse_epochs)]
_AFFIX = r"(?!.*step-\d)[\w.=+-]*"
_Prefix = Annotated[str, t.matching(rf"(?!\.){_AFFIX}", "should be part of a plain folder name, with no dot first")]
_Suffix = Annotated[str, t.matching(rf"(?!\d){_AFFIX}", "should be part of a plain folder name, with no digit first")]
_SignedMetric = Annotated[str, t.matching(r"[+-]\S+", "should be +name to maximise or -name to minimise")]


class TrainOptions(ObjectiveOptions, Recipe):
    """The options of `anytune train`. Those left at None come from the DeepSpeed JSON, or else from a default."""

    trust_remote_code: bool = option(False, Group.MODEL)
    """Run the code that comes with a hub model, and the plug-ins that a checkpoint names."""
    data: Annotated[list[DataSet], BeforeValidator(_to_data_sets)] = option([], Group.MAIN, "DATA")
    """Data sets: each a file, a folder, a quoted glob pattern, or the hub's owner/name[:split]."""
    val_data: Annotated[list[DataSet], BeforeValidator(_to_data_sets)] = option([], Group.MAIN, "DATA")
    """Data sets to validate on, after each epoch and at the end."""
    data_weights: t.ListOf[t.Positive] = option([], Group.DATA, "WEIGHT")
    """The sampling weight of each data set. By default all rows have the same weight."""
    columns: dict[Column, t.Text] = option({}, Group.DATA, "COLUMN")
    """The column that holds this field, if it is not recognized by its name."""
    ignore_columns: t.ListOf[t.Text] = option([], Group.DATA, "COLUMN")
    """Columns to ignore."""
    skip_bad_rows: bool = option(False, Group.DATA)
    """Skip bad rows, and list them in LOG_PATH/bad_rows.jsonl. By default a bad row stops the run."""
    allow_urls: bool = option(False, Group.DATA)
    """Download media that rows refer to by an http or https URL."""
    streaming: bool = option(False, Group.DATA)
    """Read data shards sequentially, without indexing or checking all rows first. Requires max_steps."""
    shuffle_window: t.Count = option(2048, Group.DATA, "ROWS")
    """The size of the shuffle buffer when streaming."""
    workers: t.Natural | None = option(None, Group.DATA)
    """Threads per rank that prefetch and decode media. By default the rank's share of the cores, up to 8."""
    max_row_bytes: t.Count = option(MAX_ROW_BYTES, Group.DATA, "BYTES")
    """Reject a row, an archive member or a download that is larger than this."""
    max_nesting: t.Count = option(MAX_NESTING, Group.DATA, "DEPTH")
    """Reject JSON that is nested deeper than this."""
    media_root: t.DiskPath | None = option(None, Group.DATA, "FOLDER")
    """The folder that media paths are relative to. By default, the data file's."""
    pair_direction: Literal["to_text", "to_media", "both"] | None = option(None, Group.DATA)
    """Which way to train on a pair of a file and its caption. By default to_media in stage 2, otherwise to_text."""
    pair_prompts: dict[Literal["to_text", "to_media", "speech", "distill"], t.Text] = option({}, Group.DATA, "TEXT")
    """The prompt for a file and its caption. By default "{media} Describe this." to text, "{caption}" to media,
    "{media} Transcribe this." for speech and its transcript, and "{media}" alone for objective distill."""
    augment: _Views = option(1, Group.DATA, "VIEWS")
    """Train on this many views of each image and recording, or with true on 4: itself, and random variations."""
    max_length: t.Count | None = option(None, Group.DATA, "TOKENS")
    """Truncate samples to this length. By default 2048, or the LM's context length if that is less."""
    epochs: _Epochs | None = option(None, Group.MAIN, "N|auto")
    """Passes over the data; 1 by default, or as many as max_steps needs. auto trains while validation improves."""
    max_steps: t.Count | None = option(None, Group.OPTIMIZATION)
    """Stop after this many optimizer steps."""
    batch_size: t.Count | None = option(None, Group.MAIN)
    """The global batch size: samples per optimizer step, over all ranks; 16 by default."""
    micro_batch_size: t.Count | None = option(None, Group.OPTIMIZATION)
    """The maximum number of samples per forward pass on one rank. It changes memory use, not the result."""
    micro_batch_tokens: t.Count | None = option(None, Group.OPTIMIZATION)
    """The maximum number of tokens per forward pass on one rank; 4096 on a GPU and 512 on a CPU by default."""
    lr: t.Positive | None = option(None, Group.MAIN, "LR")
    """The peak learning rate: 1e-3 in stages 1 and 2, 2e-4 in stage 3, and 2e-5 if lm or an encoder trains.
    With objective dpo or grpo, it is a tenth of that."""
    component_lr: dict[str, t.Positive] = option({}, Group.OPTIMIZATION)
    """Peak learning rates of single components, such as projector.image, or of kinds, such as projector."""
    optimizer: t.Text | None = option(None, Group.OPTIMIZATION, "CLASS")
    """A class of torch.optim, or module:Class; AdamW by default."""
    optimizer_args: t.Kwargs = option({}, Group.OPTIMIZATION)
    """Keyword arguments of the optimizer."""
    scheduler: t.Text | None = option(None, Group.OPTIMIZATION, "NAME")
    """linear (the default), cosine, constant, a class of torch.optim.lr_scheduler, or module:Class."""
    scheduler_args: t.Kwargs = option({}, Group.OPTIMIZATION)
    """Keyword arguments of the learning rate scheduler."""
    warmup_rate: t.Fraction | None = option(None, Group.OPTIMIZATION, "FRACTION")
    """The learning rate warms up over this fraction of the steps, but at least 10 and at most half; 0.03 by default."""
    weight_decay: t.NonNegative | None = option(None, Group.OPTIMIZATION, "DECAY")
    """The optimizer's weight decay; 0 by default."""
    max_grad_norm: t.NonNegative | None = option(None, Group.OPTIMIZATION, "NORM")
    """Clip gradients to this norm; 1 by default, and 0 disables clipping."""
    align_weight: t.NonNegative = option(1.0, Group.OUTPUTS, "WEIGHT")
    """The weight of the alignment loss, between an output head's result and the decoder's embedding of the caption."""
    standardize_heads: bool | None = option(None, Group.OUTPUTS)
    """Standardize the input of a new output head, which then learns much faster. True in commands."""
    denoise_weight: t.NonNegative = option(0.0, Group.OUTPUTS, "WEIGHT")
    """The weight of the image decoder's denoising loss, on rows that include the target image."""
    precision: Precision | None = option(None, Group.MEMORY)
    """By default bf16 on a GPU that supports it, fp16 on an older one, and fp32 on a CPU."""
    activation_checkpointing: bool = option(False, Group.MEMORY)
    """Recompute the LM's activations in the backward pass, to save memory (gradient checkpointing)."""
    kernels: bool = option(True, Group.MEMORY)
    """With false, use transformers' and PEFT's layers, attention and loss: slower, and the same up to rounding."""
    empty_cache_steps: t.Count | None = option(None, Group.MEMORY)
    """Release the GPU's cached memory every N steps."""
    max_skipped_steps: t.Count = option(10, Group.OPTIMIZATION)
    """Stop with an error after this many consecutive steps are skipped because of NaN or infinite values."""
    ds_config_path: t.Text = option("zero2", Group.MEMORY, "FILE|PRESET")
    """A DeepSpeed JSON file, or a preset: zero0, zero1, zero2, zero3, zero2_offload, zero3_offload."""
    seed: t.Seed = option(0, Group.OPTIMIZATION)
    """The random seed for new weights, sample order and dropout."""
    val_split: Annotated[t.Positive, Field(lt=1)] | None = option(None, Group.VALIDATION, "FRACTION")
    """Hold out this fraction of data to validate on. Rows that share a media file stay on one side."""
    val_steps: t.Count | None = option(None, Group.VALIDATION)
    """Validate every N steps, instead of after each epoch."""
    val_replies: t.Natural | None = option(None, Group.VALIDATION, "ROWS")
    """Validation rows to generate replies for: all if best_metric scores replies, else 64 with decoders, else none."""
    normalize: Normalization = option(False, Group.VALIDATION)
    """Apply Whisper's basic normalizer before replies are scored, or with english, its English normalizer."""
    val_previews: t.Natural = option(1, Group.VALIDATION)
    """The number of generated items per modality to decode for TensorBoard."""
    best_metric: _SignedMetric | None = option(None, Group.VALIDATION, "METRIC")
    """The validation metric for `best` and early stopping: +name to maximise, -name to minimise; -loss by default."""
    early_stopping_patience: t.Count | None = option(None, Group.VALIDATION)
    """Stop after this many consecutive validations that do not improve best_metric."""
    hooks: t.ListOf[Annotated[t.Kwargs, BeforeValidator(_to_hook_spec)]] = option([], Group.VALIDATION, "CLASS")
    """Custom hooks, as file.py:Class or module:Class."""
    init_from: t.Text | None = option(None, Group.MAIN, "CKPT")
    """Start from the weights of this checkpoint or .pt file. Model options that are not given are taken from it."""
    init_strict: bool = option(True, Group.CHECKPOINTS)
    """With false, load the tensors of init_from that match the model, and only warn about the rest."""
    resume: t.Text | None = option(None, Group.MAIN, "auto|CKPT")
    """Resume a run: auto for the newest complete checkpoint in save_path, step-N or epoch-N there, or a checkpoint."""
    save_path: t.Text | None = option(None, Group.MAIN, "FOLDER")
    """The run's folder or URL, which gets step-N checkpoints and the links `last` and `best`."""
    save_steps: t.Count | None = option(None, Group.CHECKPOINTS)
    """Save every N steps, as well as at the end."""
    save_epochs: t.Count | None = option(None, Group.CHECKPOINTS)
    """Save every N epochs, as well as at the end."""
    save_minutes: t.NonNegative = option(30.0, Group.CHECKPOINTS, "MINUTES")
    """Save an interim checkpoint after this long without a save; the next checkpoint replaces it. 0 disables this."""
    save_prefix: _Prefix = option("", Group.CHECKPOINTS, "TEXT")
    """Text before step-N in a checkpoint's name."""
    save_suffix: _Suffix = option("", Group.CHECKPOINTS, "TEXT")
    """Text after step-N in a checkpoint's name."""
    keep_last: t.Count | None = option(None, Group.CHECKPOINTS)
    """Keep only the newest N checkpoints, and the best one."""
    save_resume_state: bool = option(True, Group.CHECKPOINTS)
    """With false, checkpoints hold no optimizer or RNG state, and cannot be resumed."""
    hub_repo: t.Text | None = option(None, Group.CHECKPOINTS, "REPO")
    """At the end, push the best checkpoint, or else the last, to this repository on the Hugging Face hub."""
    hub_private: bool = option(True, Group.CHECKPOINTS)
    """With false, hub_repo may be public."""
    log_path: t.Text | None = option(None, Group.LOGGING, "FOLDER")
    """The folder or URL for metrics.jsonl and TensorBoard; SAVE_PATH/log by default."""
    logging_step: t.Count = option(10, Group.LOGGING)
    """Log every N steps, and the last step."""
    log_each_rank: bool = option(False, Group.LOGGING)
    """Also write each rank's metrics and messages to log_path."""
    report_samples: t.Natural | None = option(None, Group.LOGGING, "ROWS")
    """The number of rows with replies in LOG_PATH/report.html. By default 12, or what fits in 5% of the run."""
    wandb_project: t.Text | None = option(None, Group.LOGGING, "NAME")
    """Also log to this Weights & Biases project."""
    cache_dir: t.DiskPath | None = option(None, Group.CACHE, "FOLDER")
    """The folder for cached encoder features; ~/.cache/anytune by default."""
    cache_gb: t.Positive = option(100.0, Group.CACHE, "GB")
    """The maximum size of cache_dir. The least recently used features are evicted."""
    cache_features: bool = option(True, Group.CACHE)
    """With false, encode media again in every epoch and cache no features."""
    local_rank: int | None = option(None, Group.MEMORY)
    """Passed by launchers, and ignored."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        refuse_hub_outputs(save_path=self.save_path, log_path=self.log_path)
        if self.val_split and self.val_data:
            raise AnytuneError("give val_data or val_split, and not both")

    @property
    def default_lr(self) -> float:
        """Preferences and rewards adjust a model that already answers, which a supervised rate would soon undo."""
        return super().default_lr / 10 if self.objective in ("dpo", "grpo") else super().default_lr

    @property
    def validates(self) -> bool:
        return bool(self.val_data or self.val_split or self.epochs == "auto")

    def recipe(self, model: str) -> Recipe:
        """Returns the model's options. `model` is the kind that was built, and applies unless the options name one."""
        values = self.model_dump(include=set(Recipe.model_fields))
        values["model"] = self.model or model
        return Recipe(**values)
