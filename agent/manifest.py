"""manifest.json, which describes a checkpoint and marks it as whole. Reading one needs no torch."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from anytune.errors import AnytuneError
from anytune.textfile import read_json, read_text

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
LAST = "last"


class ComponentRecord(BaseModel):
    source: str | None
    identity: dict[str, Any]


class TensorRecord(BaseModel):
    shape: list[int]
    sha256: str
    trainable: bool


class StageRecord(BaseModel):
    stage: int | None
    steps: int
    trained: list[str]


class Manifest(BaseModel):
    format_version: int
    anytune_version: str
    step: int
    recipe: dict[str, Any] | None
    stages: list[StageRecord]
    components: dict[str, ComponentRecord]
    tensors: dict[str, TensorRecord]


def find_checkpoint(path: Path) -> Path:
    """The checkpoint folder that `path` means: itself, or the `last` of a run."""
    if not path.exists():
        raise AnytuneError(f"no such checkpoint: {path}")
    if not path.is_dir() and path.name != LAST:
        raise AnytuneError(f"{path} is a file; give the checkpoint's folder")
    for folder in (path, path / LAST):
        if folder.is_file():  # a pointer, on storage without links
            folder = folder.parent / read_text(folder).strip()
        if (folder / MANIFEST).is_file():
            return folder.resolve() if folder.is_symlink() else folder
    raise AnytuneError(f"{path} is not a checkpoint: it has neither {MANIFEST} nor {LAST}/{MANIFEST}")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    values = read_json(path)
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise AnytuneError(f"{path} has format version {version}, and this anytune reads {FORMAT_VERSION}; upgrade it")
    try:
        return Manifest.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AnytuneError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
