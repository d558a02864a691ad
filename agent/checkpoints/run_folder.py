"""The folder of a run: which checkpoint it resumes from, who may write in it, its links, and what it keeps."""

import re
from contextlib import suppress
from itertools import count

from anytune.agent.checkpoints.lock import RunLock
from anytune.agent.checkpoints.manifest import BEST, LAST, MANIFEST, DamagedCheckpoint, tensor_file
from anytune.agent.checkpoints.reading import (
    Checkpoint,
    find_checkpoint,
    is_unfinished,
    readable_checkpoints,
    step_folders,
)
from anytune.console import log
from anytune.errors import AnytuneError, listing
from anytune.options import TrainOptions
from anytune.place import PARTIAL, LocalPlace, Place, explained

AUTO = "auto"


def resume_candidate(options: TrainOptions) -> Checkpoint | None:
    """A checkpoint of the run that is to be resumed, found without reading any weights."""
    if not options.resume:
        return None
    is_short = re.fullmatch(rf"{AUTO}|{LAST}|{BEST}|(step|epoch)-\d+", options.resume)
    if not options.save_path and options.resume == AUTO:
        raise AnytuneError("resume auto looks in save_path, which is not given")
    if not options.save_path or not is_short:
        return find_checkpoint(options.resume)
    run = Place.of(options.save_path)
    if options.resume != AUTO:
        return find_checkpoint(run / options.resume)
    with explained(f"cannot read save_path {run}"):
        return next(readable_checkpoints(run), None)


def resume_point(options: TrainOptions) -> Checkpoint | None:
    """The checkpoint to resume from, with every file checked."""
    checkpoint = resume_candidate(options)
    if options.resume != AUTO or not options.save_path:
        if checkpoint and (reason := _unfit(checkpoint)):
            raise AnytuneError(reason)
        return checkpoint
    passed_over: list[str] = []
    with explained(f"cannot read save_path {options.save_path}"):
        folders = step_folders(Place.of(options.save_path))
    for _, place in folders:
        try:
            reason = _unfit(checkpoint := Checkpoint(place))
        except DamagedCheckpoint as error:
            reason = str(error)
        if reason is None:
            for earlier in passed_over:
                log.warning(f"{earlier}; falling back to {place.name}")
            return checkpoint
        passed_over.append(reason)
    if passed_over:
        raise AnytuneError(
            listing(f"no checkpoint in {options.save_path} can be resumed:", passed_over)
            + "\nTo start afresh, choose another save_path, or remove that one."
        )
    log.info(f"{options.save_path} has no checkpoint yet, so the run starts afresh")
    return None


def _unfit(checkpoint: Checkpoint) -> str | None:
    if tensor_file("resume") not in checkpoint.manifest.files:
        return f"{checkpoint} has no resume state, though init_from can take its weights"
    try:
        checkpoint.verify()
    except DamagedCheckpoint as error:
        return str(error)
    return None


class RunFolder:
    """Holds the lock on `save_path` from its creation until `release`."""

    def __init__(self, options: TrainOptions, origin: Place | None) -> None:
        """`origin` is the checkpoint that the run carries on from. Only that gives it the right to a used folder."""
        assert options.save_path
        self.place, self._options = Place.of(options.save_path), options
        self.is_home = origin is not None and origin.parent.identity == self.place.identity
        with explained(f"cannot write to save_path {self.place}"):
            self.lock = RunLock(self.place)
            try:
                self._refuse_anothers_folder()
            except BaseException:
                self.release()
                raise

    def _refuse_anothers_folder(self) -> None:
        is_used = step_folders(self.place) or any((self.place / name).exists() for name in (LAST, MANIFEST))
        if is_used and not self.is_home:
            remedy = "" if self._options.resume == AUTO else "use --resume auto to carry on from them, "
            raise AnytuneError(
                f"{self.place} already holds checkpoints; {remedy}choose another save_path, or remove that one"
            )

    def release(self) -> None:
        self.lock.release()

    def folder_for(self, step: int) -> Place:
        return self.place / f"{self._options.save_prefix}step-{step}{self._options.save_suffix}"

    def rewind(self, origin: Place | None, step: int, best: str | None) -> None:
        """Makes the folder what it was when `origin` had just been saved. Later checkpoints are moved, not removed."""
        with explained(f"cannot tidy save_path {self.place}"):
            for place in (self.place / name for name in self.place.names()):
                if re.fullmatch(rf"\.[0-9a-f]{{32}}\{PARTIAL}", place.name) or is_unfinished(place):
                    place.remove()
            if not self.is_home or origin is None:
                for link in (BEST, LAST) if best else ():
                    self.point(link, best)
                return
            copies = {name: self._unlinked(name) for name in (LAST, BEST)}
            self.point(LAST, copies.get(origin.name) or origin.name)
            self.point(BEST, best)
            for number, place in step_folders(self.place):
                if number > step and place.name != origin.name:
                    log.warning(f"{place} is later than step {step}; moved to {self._set_aside(place)}")
        self.remove_expired()

    def point(self, link: str, name: str | None) -> None:
        with explained(f"cannot write {self.place / link}"):
            (self.place / link).point_at(name) if name else (self.place / link).remove()

    def remove_expired(self) -> None:
        """Those beyond keep_last. A folder that someone has given another name is theirs to keep."""
        if not self._options.keep_last:
            return
        try:
            linked = {(self.place / link).pointee() for link in (LAST, BEST)}
            ours = [place for step, place in step_folders(self.place) if place.name == self.folder_for(step).name]
            for place in ours[self._options.keep_last :]:
                if place.name not in linked:
                    remove_checkpoint(place)
        except OSError as error:
            log.warning(f"cannot remove old checkpoints from {self.place}: {error}")

    def _unlinked(self, link: str) -> str | None:
        """A copied run can have a folder in place of a link. It gets back the name of its step."""
        place = self.place / link
        if place.pointee() or not place.is_dir():
            return None
        with suppress(DamagedCheckpoint):
            target = self.folder_for(Checkpoint(place).manifest.step)
            self._set_aside(place) if target.exists() else _move(place, target)
            return target.name
        self._set_aside(place)
        return None

    def _set_aside(self, place: Place) -> Place:
        target = next(spot for n in count(1) if not (spot := self.place / f"set-aside-{n}" / place.name).exists())
        _move(place, target)
        return target


def _move(source: Place, target: Place) -> None:
    if isinstance(source, LocalPlace) and isinstance(target, LocalPlace):
        target.path.parent.mkdir(exist_ok=True)
        source.path.rename(target.path)
        return
    for name in sorted(source.names(), key=lambda name: name == MANIFEST):
        _move(source / name, target / name) if (source / name).is_dir() else (source / name).copy_file(target / name)
    remove_checkpoint(source)


def remove_checkpoint(place: Place) -> None:
    """In such an order that no kill leaves a part of it that looks whole, or damaged."""
    if not isinstance(place, LocalPlace) and place.exists():
        (place / PARTIAL).write(b"")
        (place / MANIFEST).remove()
    place.remove()
