"""The delta: all that differs from the published base. Saving it, and loading it strictly."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from anytune import __version__
from anytune.agent import storage
from anytune.agent.engine import full_shape, read_tensors, write_tensors
from anytune.agent.inventory import Entry, take_inventory
from anytune.agent.manifest import (
    FORMAT_VERSION,
    ComponentRecord,
    Manifest,
    StageRecord,
    TensorRecord,
    find_checkpoint,
    read_manifest,
)
from anytune.agent.ranks import Ranks
from anytune.console import log
from anytune.errors import AnytuneError, listing, plural
from anytune.models.protocol import TunableModel


class Delta:
    """Remembers what was loaded, so that one stage's work is still saved after a later stage has frozen it."""

    def __init__(self, model: TunableModel, engine: Any, ranks: Ranks) -> None:
        self.model, self.engine, self.ranks = model, engine, ranks
        self.loaded: set[str] = set()
        self.stages: list[StageRecord] = []

    def entries(self) -> dict[str, Entry]:
        return {
            name: entry
            for name, entry in take_inventory(self.model).items()
            if entry.tensor.requires_grad or name in self.loaded or entry.component.source is None
        }

    def uncalibrated(self) -> set[str]:
        """The components with buffers that no checkpoint has set."""
        unset = [entry for name, entry in self.entries().items() if name not in self.loaded]
        return {entry.component.name for entry in unset if not entry.is_parameter}

    def save(self, folder: Path, step: int) -> None:
        entries = self.entries()
        values = read_tensors(self.engine, {name: entry.tensor for name, entry in entries.items()})
        if broken := [name for name, value in values.items() if not value.isfinite().all()]:
            raise AnytuneError(f"{folder} is not saved, since {broken[0]} holds values that are not finite")

        def write() -> None:
            trained = dict.fromkeys(entry.component.name for entry in entries.values() if entry.tensor.requires_grad)
            stage = self.model.recipe.stage if self.model.recipe else None
            this_stage = [StageRecord(stage=stage, steps=step, trained=list(trained))] if self.engine else []
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                anytune_version=__version__,
                step=step,
                recipe=self.model.recipe.model_dump(mode="json") if self.model.recipe else None,
                stages=self.stages + this_stage,
                components={
                    component.name: ComponentRecord(source=component.source, identity=dict(component.identity))
                    for component in self.model.components()
                },
                tensors={
                    name: TensorRecord(
                        shape=list(value.shape),
                        sha256=storage.checksum(value),
                        trainable=entries[name].tensor.requires_grad,
                    )
                    for name, value in values.items()
                },
            )
            storage.write_checkpoint(folder, values, manifest, self.model.save_assets)

        self.ranks.on_first(write)

    def load(self, path: Path, strict: bool, untouched: bool) -> None:
        """Checks everything before it changes anything. `untouched` means that no update has been made."""
        folder = find_checkpoint(path)
        manifest, values = read_manifest(folder), storage.read_delta(folder)
        inventory = take_inventory(self.model)
        misfits = {name: problem for name in values if (problem := _misfit(name, values[name], inventory, manifest))}
        problems = [
            *self._other_identities(manifest),
            *self._missing(values, manifest, untouched and not self.loaded),
            *misfits.values(),
        ]
        if problems and strict:
            raise AnytuneError(
                listing(f"the checkpoint {folder} does not fit this model:", problems)
                + "\nTo load only what fits, use --init_strict false, or strict=False from Python."
            )
        if problems:
            log.warning(listing(f"loading {folder} in spite of {plural(len(problems), 'difference')}:", problems))
        fitting = {name: value for name, value in sorted(values.items()) if name not in misfits}
        write_tensors(self.engine, self.ranks, {name: inventory[name].tensor for name in fitting}, fitting)
        self.loaded |= set(fitting)
        self.stages = manifest.stages

    def _other_identities(self, manifest: Manifest) -> Iterator[str]:
        for component in self.model.components():
            if (record := manifest.components.get(component.name)) is None:
                continue
            for what, then in record.identity.items():
                if what not in component.identity or (now := component.identity[what]) == then:
                    continue
                if isinstance(then, str) and len(then) == 64:
                    yield (
                        f"{component.name}: different {what}: it was trained with {record.source} ({then[:8]}), "
                        f"and this model has {component.source} ({now[:8]})"
                    )
                else:
                    yield f"{component.name}: {what} was {then} in training, and is {now} in this model"

    def _missing(self, values: dict[str, Tensor], manifest: Manifest, pristine: bool) -> Iterator[str]:
        expected = dict.fromkeys(manifest.tensors)
        for name, entry in self.entries().items():
            component = entry.component
            is_new = component.starts_neutral and component.name not in manifest.components
            # An untouched model already has the right value for a published weight or a new, neutral part.
            if not (pristine and (is_new or component.source is not None)):
                expected[name] = None
        return (f"missing tensor {name}" for name in expected if name not in values)


def _misfit(name: str, value: Tensor, inventory: dict[str, Entry], manifest: Manifest) -> str | None:
    if name not in inventory:
        return f"unknown tensor {name}"
    if value.shape != (shape := full_shape(inventory[name].tensor)):
        return f"wrong shape: {name} is {list(value.shape)} in the checkpoint and {list(shape)} in this model"
    if name not in manifest.tensors or storage.checksum(value) != manifest.tensors[name].sha256:
        return f"damaged tensor {name}: it does not match the manifest's checksum"
    return None
