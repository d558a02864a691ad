"""Choosing each modality's decoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.data.library import Library
from anytune.models.decoders.base import Decoder, Site
from anytune.models.decoders.pipeline import Pipeline
from anytune.models.decoders.retrieval import Retrieval, SentenceEncoder
from anytune.options import MODALITIES, Modality, Recipe


def open_decoders(recipe: Recipe, site: Site, known: Mapping[str, Mapping[str, Any]]) -> dict[Modality, Decoder]:
    """`known` holds a checkpoint's identities, by component."""
    encoder = SentenceEncoder(recipe.retrieval_encoder, site)
    decoders: dict[Modality, Decoder] = {}
    for modality in (modality for modality in MODALITIES if modality in recipe.decoders):
        source, identity = recipe.decoders[modality], known.get(f"decoder.{modality}")
        if source.lower().endswith(".jsonl") or Path(source).is_file():
            decoders[modality] = Retrieval(Library(Path(source), modality), encoder, site, identity)
        else:
            decoders[modality] = Pipeline(modality, source, site, identity)
    return decoders
