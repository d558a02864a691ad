"""Shows rows as a model would see them, without loading the LM's weights."""

from dataclasses import dataclass, field
from itertools import groupby

from anytune.data.media.modalities import try_decoding
from anytune.data.sample import Sample, Source
from anytune.models.portable.encoding import RawInput
from anytune.models.processing.batch import IGNORE
from anytune.models.processing.processor import Processor
from anytune.options import Modality, Recipe


@dataclass(frozen=True)
class StandInReader:
    """Checks that a file decodes, for a modality that has no encoder. The item counts as one token."""

    modality: Modality
    recipe: Recipe

    def __call__(self, source: Source) -> RawInput:
        try_decoding(self.modality, source, self.recipe)
        return RawInput([], 1)


@dataclass
class Preview:
    processor: Processor
    guessed: set[str] = field(default_factory=set)  # modalities seen that have no encoder to give their token count

    def measure(self, sample: Sample) -> tuple[int, list[str]]:
        """Returns the sample's length before truncation, and the warnings about it."""
        examples = self.processor.examples(sample)
        readers = self.processor.readers
        self.guessed.update(item.modality for item in sample.media if isinstance(readers[item.modality], StandInReader))
        warnings = list(examples[0].warnings)
        if any(example.truncated for example in examples):
            warnings.append("max_length cuts off labels")
        return max(example.full_length for example in examples), warnings

    def pieces(self, sample: Sample) -> list[tuple[str, bool]]:
        """Returns the sample's text in segments, each with whether it is labelled."""
        example = self.processor.example(sample)
        blocks = self.processor.signal_ids.blocks.items()
        signals = {id_: f"<{modality} signal {n}>" for modality, block in blocks for n, id_ in enumerate(block, 1)}
        tokens = [signals.get(id_, id_) for id_ in (*example.ids, example.targets[-1])]
        for span in example.media:
            tokens[span.start : span.start + span.tokens] = [""] * span.tokens
            tokens[span.start] = f"<{span.modality} x {span.tokens}>"

        mask = [False, *(target != IGNORE for target in example.targets)]
        decode = self.processor.chat.tokenizer.decode
        segments = []
        for labelled, pairs in groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1]):
            runs = [list(run) for _, run in groupby((token for token, _ in pairs), key=type)]
            texts = [decode(run) if isinstance(run[0], int) else "".join(map(str, run)) for run in runs]
            segments.append(("".join(texts), labelled))
        return segments
