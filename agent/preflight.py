"""What is checked and prepared before step 1."""

from collections.abc import Collection, Sequence

from anytune.agent.inventory import take_inventory
from anytune.agent.ranks import Ranks
from anytune.console import log, progress_bar
from anytune.data.jsonl import refuse_bad_rows
from anytune.data.order import shuffled
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, plural
from anytune.models.protocol import RowReport, TunableModel
from anytune.options import Recipe, TrainOptions

_ROWS_BETWEEN_MEETINGS = 2048


def check_model(model: TunableModel, options: TrainOptions) -> None:
    if not isinstance(model, TunableModel):
        raise AnytuneError(f"the agent cannot train a {type(model).__name__}; make the model with anytune.build_model")
    trainable = _trainable_components(model)
    if not trainable:
        raise AnytuneError("the model has nothing to train: stage 1 needs an encoder, and stage 3 an encoder or LoRA")
    for component in model.components():
        if component.replicated and component.name in trainable:
            raise AnytuneError(f"{component.name} cannot be trained; leave its requires_grad off")
    for name in sorted(options.model_fields_set & set(Recipe.model_fields)) if model.recipe else ():
        if (built := getattr(model.recipe, name)) != (asked := getattr(options, name)):
            raise AnytuneError(
                f"the model was built with {name} {built}, but args has {asked}; pass both the same args"
            )


def _trainable_components(model: TunableModel) -> set[str]:
    return {entry.component.name for entry in take_inventory(model).values() if entry.tensor.requires_grad}


def check_rows(model: TunableModel, samples: Sequence[Sample], ranks: Ranks) -> None:
    """Each rank prepares its share. All of them learn of every bad row, and stop together."""
    notable: list[RowReport] = []
    trainable = _trainable_components(model)
    idle = set(trainable)
    span = _ROWS_BETWEEN_MEETINGS * ranks.size
    with progress_bar(len(samples), "preparing", "row", leave=False, delay=2) as bar:
        # Ranks meet often, since one that waited for a much slower one at the very end would time out.
        for start in range(0, len(samples), span):
            found = []
            for report in model.prepare(ranks.share(samples[start : start + span])):
                bar.update(min(ranks.size, len(samples) - bar.n))
                idle &= report.skips
                found += [report] if report.problem or report.cut else []
            for their_idle, theirs in ranks.gather((idle, found)):
                idle &= their_idle
                notable += theirs

    if notable:
        position = {sample.origin: index for index, sample in enumerate(samples)}
        notable.sort(key=lambda report: position[report.origin])
    refuse_bad_rows([report.problem for report in notable if report.problem])
    if notable:
        log.warning(f"max_length cuts off labels in {plural(len(notable), 'row')}, first at {notable[0].origin}")
    if idle == trainable:
        raise AnytuneError(f"nothing would learn: no row has media for {', '.join(sorted(idle))} before an answer")
    if idle:
        log.warning(f"no row has media for {', '.join(sorted(idle))}, which will not learn")


def calibrate(model: TunableModel, samples: Sequence[Sample], fresh: Collection[str], seed: int, ranks: Ranks) -> None:
    # Files are often sorted by class, so their first rows are no fair sample.
    model.calibrate([samples[index] for index in shuffled(len(samples), seed, epoch=0)], fresh)
    for entry in take_inventory(model).values():
        if entry.component.name in fresh and not entry.is_parameter:
            ranks.copy_from_first(entry.tensor)  # ranks that encoded for themselves can differ in the last bit
