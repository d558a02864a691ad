"""What is checked and prepared before step 1."""

from collections.abc import Collection, Sequence

from anytune.agent.inventory import is_sharded, take_inventory
from anytune.agent.ranks import Ranks
from anytune.console import log, progress_bar
from anytune.data.jsonl import refuse_bad_rows
from anytune.data.order import shuffled
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, plural
from anytune.models.protocol import TunableModel
from anytune.options import Recipe, TrainOptions

_ROWS_BETWEEN_MEETINGS = 2048


def check_model(model: TunableModel, options: TrainOptions) -> None:
    if not isinstance(model, TunableModel):
        raise AnytuneError(f"the agent cannot train a {type(model).__name__}; make the model with anytune.build_model")
    trainable = _trainable_components(model)
    if not trainable:
        raise AnytuneError(
            "the model has nothing to train: stage 1 needs an encoder, 2 a decoder, and 3 either or LoRA"
        )
    for component in model.components():
        if component.replicated and component.name in trainable:
            raise AnytuneError(f"{component.name} cannot be trained; leave its requires_grad off")
    for name in sorted(options.model_fields_set & set(Recipe.model_fields)) if model.recipe else ():
        if (built := getattr(model.recipe, name)) != (asked := getattr(options, name)):
            raise AnytuneError(
                f"the model was built with {name} {built}, but args has {asked}; pass both the same args"
            )


def check_shards(model: TunableModel, ranks: Ranks) -> None:
    if ranks.shards > 1 and not any(is_sharded(parameter) for parameter in model.parameters()):
        raise AnytuneError(
            "no parameter is marked as split over the mpu's model ranks, so clipping would use a wrong norm; "
            "set tensor_model_parallel = True on each that is"
        )


def _trainable_components(model: TunableModel) -> set[str]:
    return {entry.component.name for entry in take_inventory(model).values() if entry.tensor.requires_grad}


def check_rows(model: TunableModel, samples: Sequence[Sample], ranks: Ranks) -> set[str]:
    """Each rank prepares its share. All of them learn of every bad row, and stop together.

    Returns the trainable components that no row gives a gradient.
    """
    problems: dict[str, str | None] = {}  # None for a row that is only cut
    idle = _trainable_components(model)
    span = _ROWS_BETWEEN_MEETINGS * ranks.data_size
    with progress_bar(len(samples), "preparing", "row", leave=False, delay=2) as bar:
        # Ranks meet often, since one that waited for a much slower one at the very end would time out.
        for start in range(0, len(samples), span):
            found = {}
            for report in model.prepare(ranks.share(samples[start : start + span])):
                bar.update(min(ranks.data_size, len(samples) - bar.n))
                idle &= report.skips
                if report.problem or report.cut:
                    found[report.origin] = report.problem
            for their_idle, theirs in ranks.gather([list(idle), found]):
                idle &= set(their_idle)
                problems |= theirs

    notable = [sample.origin for sample in samples if sample.origin in problems]
    refuse_bad_rows([problem for origin in notable if (problem := problems[origin])])
    if notable:
        log.warning(f"max_length cuts off labels in {plural(len(notable), 'row')}, first at {notable[0]}")
    return idle


def report_idle(model: TunableModel, idle: set[str]) -> None:
    if idle == _trainable_components(model):
        raise AnytuneError(f"nothing would learn: no row has media for {', '.join(sorted(idle))}")
    if idle:
        log.warning(f"no row has media for {', '.join(sorted(idle))}, which will not learn")


def calibrate(model: TunableModel, samples: Sequence[Sample], fresh: Collection[str], seed: int, ranks: Ranks) -> None:
    # Files are often sorted by class, so their first rows are no fair sample.
    model.calibrate([samples[index] for index in shuffled(len(samples), seed, epoch=0)], fresh)
    for entry in take_inventory(model).values():
        if entry.component.name in fresh and not entry.is_parameter:
            ranks.copy_from_first(entry.tensor)  # ranks that encoded for themselves can differ in the last bit
