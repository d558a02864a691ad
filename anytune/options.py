"""Every option, once. Flags, config keys, help text and validation are all made from these classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from anytune.errors import AnytuneError, listing, suggestion

Modality = Literal["image", "audio", "video"]
Precision = Literal["fp32", "bf16", "fp16"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)


@dataclass(frozen=True)
class Stage:
    """A preset: the kinds of component that train, and a learning rate that suits them."""

    trains: frozenset[str]
    lr: float


STAGES = {1: Stage(frozenset({"projector"}), 1e-3), 3: Stage(frozenset({"projector", "lora"}), 2e-4)}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _not_blank(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("should not be empty")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _known_stage(stage: int) -> int:
    if stage not in STAGES:
        raise ValueError("should be 1 (projectors) or 3 (LoRA and projectors)")
    return stage


def _anchored(source: str) -> str:
    # A checkpoint records its base models, and must find them again from any working directory.
    folder = Path(source).expanduser()
    return str(folder.absolute()) if folder.is_dir() else source


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]
Location = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(Path.expanduser)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else _not_blank(value))]
Source = Annotated[Text, AfterValidator(_anchored)]


class Options(BaseModel):
    """A group of options that refuses unknown names and bad values with an `AnytuneError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = [self._describe(problem) for problem in error.errors()]
            raise AnytuneError(problems[0] if len(problems) == 1 else listing("bad options:", problems)) from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
        if problem["type"] == "extra_forbidden":
            return f"unknown option {name}{suggestion(name, cls.model_fields)}"
        if problem["loc"][-1] == "[key]":
            known = [f"{problem['loc'][0]}.{modality}" for modality in MODALITIES]
            return f"unknown option {name}{suggestion(name, known)}"
        if problem["type"] == "dict_type":
            return f"{name} is set for each modality, as in {name}.image (got {problem['input']!r})"
        demand = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
        return f"{name} {demand} (got {problem['input']!r})"


class Recipe(Options):
    """What a checkpoint stores to rebuild its model."""

    llm: Source | None = None
    """The causal language model: a hub name or a folder."""
    encoders: dict[Modality, Source] = {}
    """The encoder: a hub name or a folder. Video takes an image encoder."""
    stage: Annotated[Whole, AfterValidator(_known_stage)] = 3
    """What trains: 1 is the projectors, 3 is LoRA and the projectors."""
    projector: Literal["mlp", "linear"] = "mlp"
    """What maps an encoder's features to the LM's embeddings."""
    tokens: dict[Modality, Count] = {}
    """How many tokens an item becomes. By default all of an image's or a clip's positions are kept."""
    stack: dict[Modality, Count] = {}
    """How many neighbouring positions are joined into one token; 4 by default."""
    layer: dict[Modality, Annotated[int, BeforeValidator(_not_boolean)]] = {}
    """The encoder layer whose output is used, from 1, or from the end if negative. By default, the final output."""
    image_size: Count | None = None
    """Resize whole images and video frames to this many pixels square. By default the encoder's processor decides."""
    video_frames: Count = 8
    """How many frames are taken from a video, evenly spaced in time."""
    whisper_window: Literal["full", "clip"] = "full"
    """Run Whisper on 30 s of padded input, as it was trained, or on the clip's own length, which is faster."""
    lora_r: Whole = 16
    """The rank of LoRA; 0 leaves it out."""
    lora_alpha: Positive = 32.0
    """LoRA's output is scaled by lora_alpha / lora_r."""
    lora_dropout: Fraction = 0.0
    """Dropout on LoRA's input."""
    lora_targets: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Names of the LM's layers that get LoRA. By default, its attention projections."""
    parse_control_tokens: bool = False
    """Read control tokens typed inside a message, such as <|im_end|>, as those tokens and not as text."""


class TrainOptions(Recipe):
    """The options of `anytune train`. Those left at None come from the DeepSpeed JSON, or else from a default."""

    data: Annotated[list[Location], BeforeValidator(_as_list)] = []
    """JSON Lines files of conversations."""
    media_root: Location | None = None
    """The folder that media paths are relative to. By default, the data file's."""
    max_length: Count | None = None
    """Cut rows to this many tokens. By default 2048, or the LM's limit if that is less."""
    epochs: Count | None = None
    """Passes over the data; 1 by default, or as many as max_steps needs."""
    max_steps: Count | None = None
    """Stop after this many optimizer updates."""
    batch_size: Count | None = None
    """Samples in one update, over all ranks; 16 by default."""
    micro_batch_size: Count | None = None
    """The most samples in one forward pass on one rank. It changes memory use, not the result."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass on one rank; 4096 on a GPU and 1024 on a CPU by default."""
    lr: Positive | None = None
    """The peak learning rate; 1e-3 in stage 1 and 2e-4 in stage 3 by default."""
    warmup_rate: Fraction | None = None
    """The share of updates that warm up, but at least 10 and at most half of them; 0.03 by default."""
    weight_decay: Amount | None = None
    """The optimizer's weight decay; 0 by default."""
    max_grad_norm: Amount | None = None
    """Clip gradients to this norm; 1 by default, and 0 turns clipping off."""
    precision: Precision | None = None
    """By default bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    ds_config_path: Text = "zero2"
    """A DeepSpeed JSON file, or a preset: zero0, zero1, zero2, zero3, zero2_offload, zero3_offload."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Seeds new weights, the order of samples, and dropout."""
    init_from: Location | None = None
    """Start from this checkpoint's weights. Model options that are not given are taken from it."""
    init_strict: bool = True
    """With false, load whatever fits from init_from and only warn about the rest."""
    save_path: Location | None = None
    """The run's folder, which gets step-N checkpoints and the link `last`."""
    save_steps: Count | None = None
    """Save every this many updates, as well as at the end."""
    log_path: Location | None = None
    """The folder for metrics.jsonl and TensorBoard; SAVE_PATH/log by default."""
    logging_step: Count = 10
    """Log every this many updates, and the last one."""
    cache_dir: Location | None = None
    """Where encoder features are kept; ~/.cache/anytune by default."""
    cache_features: bool = True
    """With false, encode media afresh in every epoch and store no features."""
    local_rank: int | None = None
    """Passed by launchers, and ignored."""


class Sampling(Options):
    """How a reply is drawn."""

    max_new_tokens: Count = 256
    """The most tokens in a reply."""
    temperature: Amount = 0.0
    """0 always takes the likeliest token; anything higher samples."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    top_k: Whole = 0
    """Sample among this many of the likeliest tokens; 0 is all of them."""
    seed: Annotated[Whole, Field(lt=2**32)] | None = None
    """Makes sampling repeatable."""

    def model_post_init(self, _context: Any) -> None:
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise AnytuneError(
                f"{'top_k' if self.top_k else 'top_p'} has no effect at temperature 0; set a temperature"
            )
