"""The rows that a report shows: those with the highest loss and some of the rest, each with the model's reply."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anytune.agent.distributed.collectives import Ranks
from anytune.agent.evaluation.answers import Case, generate_answers, max_new_tokens_for, preview
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.evaluation.report.page import Piece, Row, Samples
from anytune.agent.evaluation.scores import as_scored, is_exact
from anytune.agent.evaluation.uncertainty import confusions
from anytune.agent.normalizers import load_normalizer
from anytune.data.index import Subset
from anytune.data.media.audio import load_audio
from anytune.data.media.generated import GeneratedMedia, data_url
from anytune.data.media.image import load_image
from anytune.data.media.video import load_timed_frames
from anytune.data.sample import Media, Output, Sample, is_closed_set
from anytune.data.sampler import shuffled
from anytune.errors import AnytuneError
from anytune.models.protocol import PendingMedia
from anytune.options import Sampling
from anytune.options.commands import Normalization

DEFAULT_COUNT = 12
_ROWS_MEASURED, _MAX_NEW_TOKENS, _DECODING_SECONDS = 128, 128, 60
# These keep the HTML file small.
_MAX_TURNS, _MAX_MEDIA, _MAX_CHARACTERS = 4, 4, 2000
_THUMBNAIL, _FRAMES, _SAMPLE_RATE, _MAX_SECONDS = (256, 256), 16, 16000, 15
# With the rest of the report, the samples stay under 5% of the run. A command takes 8 s even with a tiny model.
_SHARE_OF_RUN, _LEAST_SECONDS, _FEWEST_ROWS_MEASURED = 0.04, 0.3, 8


class Allowance(NamedTuple):
    """The rows to show, the rows to choose them from, and the time on `time.monotonic` at which to stop."""

    shown: int
    measured: int
    deadline: float | None = None

    @classmethod
    def of(cls, count: int) -> "Allowance":
        return cls(count, max(count, _ROWS_MEASURED))

    def rows_measured(self, entries: Subset) -> Subset:
        return entries[shuffled(len(entries), 0)[: self.measured]]

    @classmethod
    def after_training(cls, seconds: float, seconds_per_row: float, ranks: Ranks) -> "Allowance":
        """Half of the time goes to measuring, and the rest to replies. `seconds_per_row` is that of a forward pass."""
        seconds = max(_SHARE_OF_RUN * seconds, _LEAST_SECONDS)
        measured = int(ranks.all_gather([min(seconds / 2 / seconds_per_row, _ROWS_MEASURED)]).min())
        if measured < _FEWEST_ROWS_MEASURED:
            return cls(0, 0)
        return cls(min(measured // 2, DEFAULT_COUNT), measured, time.monotonic() + seconds)


class ReportRows:
    """Chooses rows and generates their replies. Every rank must construct one."""

    def __init__(
        self, evaluator: LossEvaluator, entries: Subset, allowance: Allowance, normalize: Normalization
    ) -> None:
        count, _, self._deadline = allowance
        self._predictor, model = evaluator.predictor, evaluator.predictor.model
        self._normalizer = self._predictor.ranks.run_together(lambda: load_normalizer(normalize))
        subset = allowance.rows_measured(entries)
        losses = evaluator(subset, "measuring for the report").rows
        ranked = []
        for index, loss in sorted(losses.items()):
            sample = subset[index]
            case = isinstance(sample, Sample) and Case.of(sample, model)
            if case:
                ranked.append((loss.mean, case))
        ranked.sort(key=lambda pair: -np.nan_to_num(pair[0], nan=math.inf))
        worst, rest = ranked[: (count + 1) // 2], ranked[(count + 1) // 2 :]
        others = min(count // 2, len(rest))
        self._chosen = worst + [rest[(n + 1) * len(rest) // others - 1] for n in range(others)]
        self._measured = len(losses)
        self._is_closed_set = is_closed_set([case.answer.text for _, case in ranked])
        cases = [case for _, case in self._chosen]
        sampling = Sampling(max_new_tokens=min(_MAX_NEW_TOKENS, max_new_tokens_for(model, cases)))
        batch_size = evaluator.micro_batch_size
        self._results = list(generate_answers(self._predictor, cases, sampling, batch_size, self._deadline))

    def to_samples(self, source: str, step: int, decodes: bool) -> Samples | None:
        """Call on rank 0. With `decodes`, generated media are rendered too, until a time limit: decoders are slow."""
        deadline = min(time.monotonic() + _DECODING_SECONDS, self._deadline or math.inf) if decodes else 0
        rows = [
            Row(
                origin=case.prompt.origin,
                loss=loss if math.isfinite(loss) else None,
                turns=[(turn.role, _pieces(turn.parts)) for turn in case.prompt.messages[-_MAX_TURNS:]],
                answer=_pieces(case.answer.parts),
                reply=_pieces(reply.parts if reply else [outcome.prediction], deadline),
                is_exact=is_exact(as_scored(outcome, self._normalizer)),
                is_cut=outcome.finish_reason == "length",
            )
            for (loss, case), (outcome, reply) in zip(self._chosen, self._results, strict=False)
        ]
        self._predictor.model.offload()
        if not rows:
            return None
        scored = [as_scored(outcome, self._normalizer) for outcome, _ in self._results]
        confused = confusions(scored) if self._is_closed_set else []
        return Samples(source=source, step=step, measured=self._measured, rows=rows, confusions=confused)


def _pieces(parts: Iterable[Any], deadline: float = 0) -> list[Piece]:
    pieces: list[Piece] = []
    for part in parts:
        if isinstance(part, str):
            if len(part) > _MAX_CHARACTERS:
                part = part[:_MAX_CHARACTERS] + " …"
            pieces.append(Piece(text=part))
            continue
        piece = Piece(modality=part.modality)
        if isinstance(part, Output) and part.caption:
            piece.text = part.caption
        elif not isinstance(part, PendingMedia) and part.files:
            piece.text = part.files[0].name.partition("?")[0].rpartition("/")[2]  # a URL's query may hold a token
        if sum(bool(earlier.modality) for earlier in pieces) < _MAX_MEDIA:
            with suppress(AnytuneError):  # the file may have changed since it was checked
                media = _load(part, deadline)
                if media:
                    piece.url = data_url(_shrink(media))
        pieces.append(piece)
    return pieces


def _load(item: Media | Output | PendingMedia, deadline: float) -> GeneratedMedia | None:
    if isinstance(item, PendingMedia):
        return preview(item, 0) if time.monotonic() < deadline else None
    source: Any = item.source if isinstance(item, Media) else item.file
    if source and item.modality == "image":
        return GeneratedMedia("image", load_image(source))
    if source and item.modality == "audio":
        return GeneratedMedia("audio", load_audio(source, _SAMPLE_RATE)[:, None], _SAMPLE_RATE)
    if source and item.modality == "video":
        frames, times = load_timed_frames(source, _FRAMES)
        return GeneratedMedia("video", frames, _FRAMES / min(max(times[0] + times[-1], 0.5), _MAX_SECONDS))
    return None


def _shrink(media: GeneratedMedia) -> GeneratedMedia:
    if media.modality == "audio":
        data = media.data[: round(_MAX_SECONDS * (media.rate or 0))]
    elif media.modality == "image":
        data = media.data.copy()
        data.thumbnail(_THUMBNAIL)
    else:
        frames = [Image.fromarray(frame) for frame in media.data]
        for frame in frames:
            frame.thumbnail(_THUMBNAIL)
        data = np.stack([np.asarray(frame) for frame in frames])
    return GeneratedMedia(media.modality, data, media.rate)
