"""Output that appears whole or not at all.

A staging folder holds `new/`, where the job writes. When the destination is an existing folder, the commit moves
the files it replaces to `replaced/`, renames `new/` to `incoming/`, and moves those files in. That rename is the
point of no return: whoever finds the staging folder undoes what came before it and finishes what comes after.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttools.errors import OutputError
from ckpttools.storage.sink import sync_folder
from ckpttools.wording import format_size

_MARK = ".ckpt-staging-v1-"


class Staging:
    """Write into `folder`, then call one of the commits."""

    def __init__(self, root: Path, destination: Path) -> None:
        self._root = root
        self._destination = destination
        self.folder = root / "new"

    def commit_file(self, name: str) -> None:
        os.replace(self.folder / name, self._destination)
        sync_folder(self._destination.parent)

    def commit_folder(self, replacing: Sequence[str] = ()) -> None:
        """Files of the destination named in `replacing` are removed; all others must have no namesake staged."""
        for folder, _, _ in os.walk(self.folder):
            sync_folder(Path(folder))
        if not self._destination.exists():
            os.rename(self.folder, self._destination)
            sync_folder(self._destination.parent)
            return
        replaced = self._root / "replaced"
        replaced.mkdir()
        for name in sorted(replacing, key=_completes_folder, reverse=True):
            (replaced / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self._destination / name, replaced / name)
        sync_folder(self._destination)
        os.rename(self.folder, self._root / "incoming")
        sync_folder(self._root)
        _move_files(self._root / "incoming", self._destination)


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Leaving the block without a commit leaves nothing behind. Failed writes become `OutputError`."""
    destination = _resolved(destination)
    new_parents = [parent for parent in destination.parents if not os.path.lexists(parent)]
    root = None
    try:
        with write_failures_explained(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            root = Path(tempfile.mkdtemp(prefix=_prefix(destination), dir=_staging_parent(destination)))
            with open(root / "lock", "w") as lock:
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    staging = Staging(root, destination)
                    staging.folder.mkdir()
                    yield staging
                finally:
                    _settle(root, destination)
    finally:
        # NFS keeps the folder for as long as its lock is open.
        if root is not None:
            with suppress(OSError):
                root.rmdir()
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def write_failures_explained(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _write_failed(destination, error) from error


def clear_stale_staging(destination: Path) -> list[str]:
    """Clean up after killed runs, finishing or undoing a commit that was under way. Returns warnings."""
    destination = _resolved(destination)
    warnings = []
    for root in _staging_folders(destination):
        try:
            with open(root / "lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _settle(root, destination)
            shutil.rmtree(root, ignore_errors=True)
        except BlockingIOError:
            message = f"Another ckpt process is writing {destination}."
            raise OutputError("output_busy", message, "Wait for it, or choose another output.", destination) from None
        except OSError as error:
            warnings.append(f"{root} is left from another run ({error.strerror}). Delete it if that run has ended.")
    return warnings


def require_space(destination: Path, nbytes: int) -> None:
    real = _resolved(destination)
    existing = next(folder for folder in (real, *real.parents) if os.path.exists(folder))
    if existing != real and not existing.is_dir():
        message = f"{destination} cannot be created, because {existing} is a file."
        raise OutputError("write_failed", message, "Choose another output path.", destination)
    usage = shutil.disk_usage(existing)
    # Object stores mounted through FUSE report a size of zero.
    if usage.total and usage.free < nbytes:
        raise OutputError(
            "no_space",
            f"{destination} needs {format_size(nbytes)}, but its disk has only {format_size(usage.free)} free.",
            "Free some space or choose an output on another disk. From fp32, `--dtype bf16` halves the size.",
            destination,
        )


def _resolved(destination: Path) -> Path:
    """A link to a folder is followed. A link to a file is itself replaced: the Hub cache shares its targets."""
    if os.path.isfile(destination):
        return Path(os.path.realpath(destination.parent), destination.name)
    return Path(os.path.realpath(destination))


def _prefix(destination: Path) -> str:
    # Cut short to fit the limit on a name's length; the digest keeps long names apart.
    return f".{destination.name[:32]}{_MARK}{hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:16]}-"


def _staging_parent(destination: Path) -> Path:
    """Beside the destination, unless no rename could cross from there."""
    parent = destination.parent
    if destination.is_dir() and (_is_mount(destination) or not os.access(parent, os.W_OK)):
        return destination
    return parent


def _is_mount(folder: Path) -> bool:
    """Bind mounts count too: they share a device with their parent, yet a rename cannot enter them."""
    try:
        os.rename(folder.parent / f"{_MARK}absent", folder / f"{_MARK}absent")
    except OSError as error:
        return error.errno == errno.EXDEV or os.path.ismount(folder)
    return False


def _staging_folders(destination: Path) -> list[Path]:
    found: list[Path] = []
    for parent in (destination.parent, destination):
        with suppress(OSError):
            found += [child for child in parent.iterdir() if child.name.startswith(_prefix(destination))]
    return found


def _settle(root: Path, destination: Path) -> None:
    for waiting in (root / "incoming", root / "replaced"):
        if waiting.is_dir():
            _move_files(waiting, destination)
            break
    # `incoming` outlives `replaced`, or a kill here would bring the old files back among the new.
    if (root / "replaced").exists():
        shutil.rmtree(root / "replaced")
    shutil.rmtree(root, ignore_errors=True)


def _move_files(source: Path, destination: Path) -> None:
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_symlink() or not path.is_dir()]
    for name in sorted(names, key=_completes_folder):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, destination / name)
    sync_folder(destination)


def _completes_folder(name: str) -> tuple[bool, bool]:
    """Loaders take a folder for finished once they see these: an index or `latest`, else a weights file."""
    return name.endswith(".index.json") or name == "latest", name.endswith((".safetensors", ".bin"))


def _write_failed(destination: Path, error: OSError) -> OutputError:
    message = f"Writing {destination} failed: {error.strerror or error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OutputError("no_space", message, "Free some space or choose an output on another disk.", destination)
    if error.errno == errno.EFBIG:
        fix = "Pass a smaller `--max-shard-size`, or raise the limit that `ulimit -f` shows."
        return OutputError("write_failed", message, fix, destination)
    return OutputError("write_failed", message, "Choose an output on a disk that you can write to.", destination)
