"""A user's own captioned media, from which answers are retrieved."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anytune.data.jsonl import read_rows
from anytune.data.pairs import is_pair, read_pair
from anytune.data.rows import existing_file
from anytune.errors import AnytuneError
from anytune.options import Modality


@dataclass
class Library:
    """A JSON Lines file of caption pairs. It is read when first needed, and rows of other modalities are left out."""

    path: Path
    modality: Modality

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """By caption."""
        files: dict[str, list[Path]] = {}
        for caption, file in read_rows([self.path], self._item):
            files.setdefault(caption, []).append(file)
        if not files:
            raise AnytuneError(f"the library {self.path} has no {self.modality}")
        return files

    @cached_property
    def _captions(self) -> dict[Path, str]:
        return {file.resolve(): caption for caption, files in self.files.items() for file in files}

    def caption_of(self, file: Path) -> str | None:
        return self._captions.get(file.resolve())

    def _item(self, row: Any, origin: str, _: Path) -> list[tuple[str, Path]]:
        try:
            if not is_pair(row):
                raise AnytuneError(f'a row of a library should be {{"{self.modality}": FILE, "caption": TEXT}}')
            modality, file, caption = read_pair(row)
            return [(caption, existing_file(file, self.path.parent)[0])] if modality == self.modality else []
        except AnytuneError as error:
            raise AnytuneError(f"{origin}: {error}") from error
