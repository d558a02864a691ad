"""Finds a checkpoint, fetches its files and reads its recipe: the model options. This file imports no torch."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anytune.agent.checkpoints.manifest import BEST, LAST, MANIFEST, DamagedCheckpoint, FileRecord, Manifest
from anytune.errors import AnytuneError
from anytune.io.hub import HubRepository
from anytune.io.paths import PARTIAL, LocalPath, StoragePath, os_errors_as
from anytune.options import Recipe, TrainOptions
from anytune.options.objectives import OPTIONS_OF

REPLACEMENT = ".new"  # inside a checkpoint that is being replaced, a complete copy of the new one
INSIDE = "./"  # the prefix of a source that lies in the checkpoint's folder
_SOURCES = ("model", "llm", "encoders", "decoders", "projector", "retrieval_encoder")


class Checkpoint:
    """A folder with a manifest. Remote files are downloaded when asked for, and kept as long as this object."""

    def __init__(self, path: StoragePath) -> None:
        self.place = self._source = path
        with os_errors_as(f"cannot read the checkpoint {path}"):
            if (path / REPLACEMENT / MANIFEST).is_file():
                self._source = path / REPLACEMENT
            try:
                content = (self._source / MANIFEST).read()
            except (FileNotFoundError, NotADirectoryError):
                cause = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
                raise DamagedCheckpoint(f"{path} is not a checkpoint: {cause}") from None
        self.manifest = Manifest.parse(content, str(self._source / MANIFEST))
        self._downloads: TemporaryDirectory[str] | None = None
        self._checked: dict[str, str | None] = {}

    def __str__(self) -> str:
        return str(self.place)

    @property
    def model_files(self) -> list[str]:
        return [name for name in self.manifest.files if not name.startswith("resume")]

    def fetch(self, names: Iterable[str]) -> Path:
        """Returns a local folder that holds those of the files that exist."""
        if isinstance(self._source, LocalPath):
            return self._source.path
        with os_errors_as(f"cannot download {self}"):
            self._downloads = self._downloads or TemporaryDirectory(prefix="anytune-")
            folder = Path(self._downloads.name)
            for name in names:
                if not (folder / name).exists() and (self._source / name).is_file():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._source / name).download(folder / PARTIAL)
                    (folder / PARTIAL).rename(folder / name)
        return folder

    def damage(self, names: Collection[str]) -> list[str]:
        """Returns what is wrong with these files. Each file is hashed only once."""
        for name in names:
            if name not in self._checked:
                with os_errors_as(f"cannot read {self.place / name}"):
                    self._checked[name] = self._check_file(name)
        return list(filter(None, (self._checked[name] for name in names)))

    def verify(self) -> None:
        problems = self.damage(self.manifest.files)
        if problems:
            raise DamagedCheckpoint(f"the checkpoint {self} is damaged: {'; '.join(problems)}")

    def _check_file(self, name: str) -> str | None:
        path = self.fetch([name]) / name
        if not path.is_file():
            return f"missing file {name}"
        actual, expected = FileRecord.of(path), self.manifest.files[name]
        if actual.bytes != expected.bytes:
            return f"{name} has {actual.bytes:,} bytes, not {expected.bytes:,}"
        return None if actual == expected else f"{name} does not match the manifest's checksum"


def find_checkpoint(location: str | os.PathLike[str] | StoragePath) -> Checkpoint:
    """Opens a checkpoint's folder, the `last` of a run's folder, or RUN/last, RUN/best, RUN/step-N or RUN/epoch-N."""
    path = location if isinstance(location, StoragePath) else StoragePath.of(location)
    with os_errors_as(f"cannot read the checkpoint {path}"):
        target = path.name in (LAST, BEST) and path.pointee()
        if target and re.fullmatch(rf"stage-\d+/{LAST}", target):
            return find_checkpoint(path.parent / target)
        if target:
            return Checkpoint(path.parent / target)
        if path.is_file():
            raise AnytuneError(f"{path} is a file; give the checkpoint's folder")
        if holds_checkpoint(path):
            return Checkpoint(path)
        if (path / LAST).pointee() or (path / LAST).is_dir():
            return find_checkpoint(path / LAST)
        if path.exists():
            raise AnytuneError(f"{path} is not a checkpoint: it has neither {MANIFEST} nor {LAST}/{MANIFEST}")

        selector = re.fullmatch(r"(step|epoch)-(\d+)", path.name)
        folders = step_folders(path.parent) if selector or path.name == BEST else []
        if selector:
            for _, folder in folders:
                with suppress(DamagedCheckpoint):
                    checkpoint = Checkpoint(folder)
                    if math.isclose(getattr(checkpoint.manifest, selector[1]) or -1, int(selector[2]), rel_tol=1e-12):
                        return checkpoint
    names = [folder.name for _, folder in folders]
    if len(names) > 10:
        names[10:] = ["..."]
    hint = f"; the run has {', '.join(names)}" if names else ""
    raise AnytuneError(f"no such checkpoint: {path}{hint}")


def find_flat_file(location: str | os.PathLike[str]) -> Path | None:
    """Returns another trainer's weights file, if `location` is one or is its folder."""
    path = Path(location).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (a URL may be too long for a path)
        is_flat = path.suffix in (".pt", ".pth", ".bin", ".safetensors") and not path.with_name(MANIFEST).exists()
    else:
        is_checkpoint = any(os.path.lexists(path / name) for name in (MANIFEST, LAST))
        path /= "pytorch_model.pt"
        is_flat = os.path.isfile(path) and not is_checkpoint  # noqa: PTH113
    return path if is_flat else None


def holds_checkpoint(path: StoragePath) -> bool:
    return (path / MANIFEST).is_file() or (path / REPLACEMENT / MANIFEST).is_file()


def step_folders(run: StoragePath) -> list[tuple[int, StoragePath]]:
    """Returns the folders of a run that should be checkpoints, each with its step, newest first."""
    folders = []
    for name in run.names():
        match = re.match(r"(?!\.).*?step-(\d+)", name)
        if match and (run / name).is_dir() and not is_unfinished(run / name):
            folders.append((int(match[1]), run / name))
    return sorted(folders, key=lambda pair: -pair[0])


def is_unfinished(path: StoragePath) -> bool:
    """Returns whether a kill left `path` half uploaded or half removed, on storage that cannot rename a folder."""
    return (path / PARTIAL).is_file() and not (path / MANIFEST).is_file()


def with_sources(recipe: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a copy of `recipe` with `change` applied to each name of a base model or a plug-in."""
    return {name: _map_strings(value, change) if name in _SOURCES else value for name, value in recipe.items()}


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def stored_recipe(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the checkpoint's recipe, with absolute paths for the base models that it holds."""
    recipe = checkpoint.manifest.recipe or {}
    for name in sorted(recipe):
        if name not in Recipe.model_fields:
            raise DamagedCheckpoint(f"the recipe of {checkpoint} has {name}, which is no model option of this anytune")
    return with_sources(recipe, lambda source: _resolve_source(source, checkpoint))


def stored_reading(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with which the checkpoint's run read its rows, without any that `given` ones replace."""
    reading = checkpoint.manifest.reading.model_dump()
    if "to_text" in given.get("pair_prompts", ()):
        reading["pair_prompts"].pop("speech", None)
    mapped = given.get("columns", {}).values()
    reading["columns"] = {role: name for role, name in reading["columns"].items() if name not in mapped}
    reading["ignore_columns"] = [name for name in reading["ignore_columns"] if name not in mapped]
    return reading


def stored_objective(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the objective of the checkpoint's run, with its options. Rewards are left out, as they may be code."""
    run = checkpoint.manifest.run
    if not run or "objective" not in run.fixed:
        return {}
    names = set(OPTIONS_OF.get(run.fixed["objective"], ())) - {"rewards", "reward_weights"}
    return {"objective": run.fixed["objective"], **{name: run.adjustable.get(name) for name in names}}


def _resolve_source(source: str, checkpoint: Checkpoint) -> str:
    if not source.startswith(INSIDE):
        return source
    repository = checkpoint.place.filesystem
    if isinstance(repository, HubRepository):
        top, _, rest = source.removeprefix(INSIDE).partition("/")
        with os_errors_as(f"cannot download the base models of {checkpoint}"):
            return str(repository.local_folder((checkpoint.place / top).key) / rest)
    if not isinstance(checkpoint.place, LocalPath):
        raise AnytuneError(f"{checkpoint} holds its base models, and must be copied to a local folder first")
    return str(checkpoint.place.path.absolute() / source)


def check_trust(options: TrainOptions, user_options: TrainOptions) -> None:
    """A checkpoint may come from anyone, so plug-ins that only its recipe names need trust_remote_code."""
    plugins = ", ".join(sorted(options.plugins - user_options.plugins))
    if plugins and not user_options.trust_remote_code:
        remedy = "allow it with --trust_remote_code, or trust_remote_code=True from Python"
        raise AnytuneError(f"the checkpoint would run {plugins}; if you trust that, {remedy}")
