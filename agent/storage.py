"""Checkpoint folders on disk."""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from anytune.agent.manifest import LAST, MANIFEST, Manifest
from anytune.errors import AnytuneError

DELTA = "delta.safetensors"


def checksum(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()


def read_delta(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / DELTA)
    except (OSError, SafetensorError) as error:
        raise AnytuneError(f"cannot read {folder / DELTA}: {error}") from error


def write_checkpoint(
    folder: Path, delta: dict[str, Tensor], manifest: Manifest, assets: Callable[[Path], None]
) -> None:
    """Everything is written beside `folder` first, so a failed write harms nothing that is there."""
    if (folder / LAST).exists() or (folder.name == LAST and folder.is_symlink()):
        raise AnytuneError(f"{folder} stands for the last checkpoint of a run; save to a folder of its own")
    draft = folder.absolute().parent / f".{uuid.uuid4().hex}.partial"
    try:
        draft.mkdir(parents=True)
        save_file(delta, draft / DELTA)
        assets(draft)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
        shutil.copymode(draft / MANIFEST, draft / DELTA)  # safetensors makes files that only their owner can read
        if folder.exists():
            _move_files(draft, folder)
        else:
            draft.rename(folder)
    except (OSError, SafetensorError) as error:
        raise AnytuneError(f"cannot write the checkpoint {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_files(draft: Path, folder: Path) -> None:
    files = sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST)
    if not (folder / DELTA).exists() and (taken := [file.name for file in files if (folder / file.name).exists()]):
        raise AnytuneError(f"{folder} is not a checkpoint, and saving there would overwrite its {taken[0]}")
    for file in files:
        shutil.move(file, folder / file.name)


def point_last_at(checkpoint: Path) -> None:
    draft = checkpoint.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            draft.symlink_to(checkpoint.name, target_is_directory=True)
        except OSError:
            draft.write_text(checkpoint.name + "\n")
        draft.replace(checkpoint.with_name(LAST))
    except OSError as error:
        raise AnytuneError(f"cannot write {checkpoint.with_name(LAST)}: {error}") from error


def claim_run_folder(folder: Path) -> None:
    """Finds out before training, and not after it, that the results cannot be saved there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("step-*")) or (folder / LAST).exists() or (folder / MANIFEST).exists():
            raise AnytuneError(f"{folder} already holds checkpoints; choose another save_path, or remove that one")
        trial = folder / f".{uuid.uuid4().hex}.partial"
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise AnytuneError(f"cannot write to save_path {folder}: {error.strerror}") from error
