"""The pass over the data before step 1."""

from collections.abc import Collection, Sequence

from anytune.agent.inventory import take_inventory
from anytune.agent.ranks import Ranks
from anytune.console import log, progress_bar
from anytune.data.jsonl import refuse_bad_rows
from anytune.data.order import shuffled
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, plural
from anytune.models.protocol import RowReport, TunableModel

_ROWS_BETWEEN_MEETINGS = 2048


def check_rows(model: TunableModel, samples: Sequence[Sample], ranks: Ranks) -> None:
    """Each rank prepares its share. All of them learn of every bad row, and stop together."""
    notable: list[RowReport] = []
    trainable = {entry.component.name for entry in take_inventory(model).values() if entry.tensor.requires_grad}
    idle = set(trainable)
    span = _ROWS_BETWEEN_MEETINGS * ranks.size
    with progress_bar(len(samples), "preparing", "row", leave=False, delay=2) as bar:
        # Ranks meet often, since one that waited for a much slower one at the very end would time out.
        for start in range(0, len(samples), span):
            found = []
            for report in model.prepare(ranks.share(samples[start : start + span])):
                bar.update(min(ranks.size, bar.total - bar.n))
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
