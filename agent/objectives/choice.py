"""Builds the objective that the options name. A supervised run imports none of the others."""

from typing import TYPE_CHECKING, Any, cast

from anytune.agent.distributed.collectives import Ranks
from anytune.agent.factory import build_model
from anytune.agent.objectives.base import Objective
from anytune.agent.objectives.supervised import supervised_objective
from anytune.console import log
from anytune.errors import AnytuneError
from anytune.models.inventory import named_tensors
from anytune.models.protocol import LMOutput, TunableModel
from anytune.options import TrainOptions

if TYPE_CHECKING:
    from anytune.models.chat_model import ChatModel

_TEACHERS_OPTIONS = {"max_length", "kernels", "trust_remote_code", "cache_dir", "parse_control_tokens"}


def build_objective(
    model: TunableModel, options: TrainOptions, ranks: Ranks, engine: Any = None, zero_stage: int = 0
) -> Objective:
    if options.objective == "supervised":
        return supervised_objective(model, ranks, zero_stage)
    from anytune.agent.objectives.distill import DistillationLoss
    from anytune.agent.objectives.dpo import PreferenceLoss
    from anytune.agent.objectives.grpo import PolicyLoss
    from anytune.agent.objectives.reference import Reference
    from anytune.agent.objectives.replies import ReplySource
    from anytune.agent.objectives.rewards import Rewards
    from anytune.agent.objectives.teacher import Teacher

    student = cast("ChatModel", model)
    student.disable_dropout()  # each of these compares two passes, and noise in either would pass for a difference
    reference = Reference(model, engine) if options.has_reference else None
    source = ReplySource(student, ranks, zero_stage == 3 and ranks.dp_size > 1, options.max_new_tokens)
    if options.objective == "dpo":
        return PreferenceLoss(options, ranks, reference)
    if options.objective == "grpo":
        return PolicyLoss(options, source, Rewards(options), reference)
    if options.teacher:
        source = ReplySource(_build_teacher(student, options), ranks, False, options.max_new_tokens)
    return DistillationLoss(student, Teacher(source, student))


def check_objective(model: TunableModel, options: TrainOptions) -> None:
    if options.objective == "supervised":
        return
    if model.output_type is not LMOutput:
        raise AnytuneError(f"objective {options.objective} is for composed and native models, and this is a custom one")
    trained = {entry.component.kind for entry in named_tensors(model).values() if entry.tensor.requires_grad}
    if options.objective == "distill" and not options.teacher and "lm" in trained:
        raise AnytuneError("lm trains, so it cannot be its own teacher; give --teacher, which may name the same LM")
    if options.objective == "distill" and not options.teacher and not model.input_modalities:
        log.warning("the model takes no media, so it reads what its teacher does and learns nothing; give --teacher")


def teachers_options(options: TrainOptions) -> dict[str, Any]:
    """Returns the options that build the teacher, whole on every rank."""
    values = options.model_dump(include=_TEACHERS_OPTIONS, exclude_none=True) | {"llm": options.teacher, "lora_r": 0}
    return values | options.model_dump(include={"chat_template", "chat_template_args"}, exclude_defaults=True)


def _build_teacher(student: "ChatModel", options: TrainOptions) -> "ChatModel":
    precision = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}.get(str(student.lm.dtype), "fp32")
    try:
        teacher = build_model(teachers_options(options) | {"precision": precision})
    except AnytuneError as error:
        raise AnytuneError(f"teacher: {error}") from error
    return cast("ChatModel", teacher.requires_grad_(False).eval())
