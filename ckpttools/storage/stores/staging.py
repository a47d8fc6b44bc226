"""Output on a disk that appears whole or not at all.

A staging folder holds `lock`, which its writer keeps locked, and `new/`, where the job writes. When the destination is
an existing folder, the commit moves the files it replaces to `replaced/`, renames `new/` to `incoming/`, and moves
those files in. That rename is the point of no return: whoever finds the staging folder undoes what came before it and
finishes what comes after.

A bucket mount can do none of that, and gets the transaction of `mounts/`.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import itertools
import os
import random
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from ckpttools.errors import OutputError, StorageError, in_the_way
from ckpttools.log import Log
from ckpttools.storage.retry import retrying
from ckpttools.storage.sink import sync_folder
from ckpttools.storage.store import STAGING_MARK, Manifest, Share, Transaction, completes_folder
from ckpttools.storage.stores.mounts.probe import acts_like_a_bucket
from ckpttools.storage.stores.mounts.transaction import on_mount
from ckpttools.storage.writers import busy

_CLAIM_TRIES = 20


class Staging:
    early_names = ()
    reads_back = True

    def __init__(self, root: Path, destination: Path, log: Log, *, is_one_file: bool) -> None:
        self._is_one_file = is_one_file
        self._manifest = Manifest({})
        self._root = root
        self._destination = destination
        self._log = log
        self.folder = root / "new"
        self._is_committed = False

    def prepare(self, manifest: Manifest) -> Path:
        self._manifest = manifest
        return self.folder

    def read_back(self, own: Share) -> Path:
        return self.folder

    def commit(self, own: Share, others: Callable[[], Sequence[object]]) -> None:
        others()
        if self._is_one_file:
            self._commit_file(*self._manifest.sizes)
        else:
            self._commit_folder(self._manifest.replacing)

    def _commit_file(self, name: str) -> None:
        os.replace(self.folder / name, self._destination)
        self._is_committed = True
        sync_folder(self._destination.parent)

    def _commit_folder(self, replacing: Sequence[str]) -> None:
        destination, names = self._destination, _files_in(self.folder)
        for folder in {self.folder / parent for name in names for parent in Path(name).parents}:
            sync_folder(folder)
        if not _exists(destination, self._log):
            os.rename(self.folder, destination)
            self._is_committed = True
            sync_folder(destination.parent)
            return
        if taken := [name for name in names if name not in replacing and _exists(destination / name, self._log)]:
            raise FileExistsError(errno.EEXIST, f"{taken[0]} has appeared there")
        for folder in sorted({destination / parent for name in (*names, *replacing) for parent in Path(name).parents}):
            self._require_reachable(folder)
        replaced = self._root / "replaced"
        replaced.mkdir()
        for name in sorted(replacing, key=completes_folder, reverse=True):
            (replaced / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(destination / name, replaced / name)
        sync_folder(destination)
        os.rename(self.folder, self._root / "incoming")
        sync_folder(self._root)
        try:
            _move_files(self._root / "incoming", names, destination)
        except OSError:  # There is no way back, and settling would try again after the job had reported failure.
            _move_files(self._root / "incoming", _files_in(self._root / "incoming"), destination)
        self._is_committed = True
        try:
            shutil.rmtree(replaced)
        except OSError as error:
            message = f"The output is complete, but the old files in {replaced} could not be removed: {error.strerror}."
            self._log.warn(message, "Delete them if they are still there.")

    def settle(self) -> None:
        """Clear the staging folder away. Once the output is in place, that may be left to the next writer."""
        try:
            _settle(self._root, self._destination, self._log)
        except (OSError, StorageError):
            if not self._is_committed:
                raise

    def _require_reachable(self, folder: Path) -> None:
        """Raise unless files can be renamed into the folder. Past the point of no return, that must not fail."""
        if not _exists(folder, self._log):
            return
        if not folder.is_dir():
            raise in_the_way(folder, "is not a folder, and the output has a folder of that name")
        if _is_across_mounts(self.folder, folder):
            raise in_the_way(folder, "is on another disk or mount than the rest of the output")
        _require_writable(folder)


@contextmanager
def staged(destination: Path, log: Log, *, is_one_file: bool) -> Iterator[Transaction]:
    destination = _resolved(destination)
    if os.path.isdir(destination):
        _require_writable(destination)
    with ExitStack() as stack:
        for parent in reversed([parent for parent in destination.parents if not _exists(parent, log)]):
            stack.callback(_remove_if_empty, parent)
        destination.parent.mkdir(parents=True, exist_ok=True)
        place, on_mounts = _staging_parent(destination), _prefix(destination, "mount-")
        mount_folders = partial(_staging_folders, destination, on_mounts, log)
        if mount_folders() or acts_like_a_bucket(place, _prefix(destination)):
            transaction = on_mount(destination, place / on_mounts, mount_folders, log, is_one_file=is_one_file)
            held = stack.enter_context(transaction)
            _clear_disk_staging(destination, log)
            yield held
        else:
            yield _claim(destination, stack, log, is_one_file=is_one_file)


def _clear_disk_staging(destination: Path, log: Log) -> None:
    """Settle what writers that took a mount for a disk have left on it, as release 0.1.0 does."""
    for root in _staging_folders(destination, _prefix(destination), log):
        if not {"lock", "replaced", "incoming"} & set(_names_in(root, log)):
            shutil.rmtree(root, ignore_errors=True)
        elif not _clear_if_stale(root, destination, log):
            raise busy(destination)


def _claim(destination: Path, stack: ExitStack, log: Log, *, is_one_file: bool) -> Staging:
    """Lock a staging folder of our own, then look for others. Two writers that start together both step back."""
    for _ in range(_CLAIM_TRIES):
        with ExitStack() as attempt:
            root = Path(tempfile.mkdtemp(prefix=_prefix(destination), dir=_staging_parent(destination)))
            attempt.callback(shutil.rmtree, root, ignore_errors=True)
            with suppress(FileNotFoundError):  # The other writer took it for stale, as it was not yet locked.
                lock = attempt.enter_context(open(root / "lock", "w"))
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                others = (other for other in _staging_folders(destination, _prefix(destination), log) if other != root)
                live = [other for other in others if not _clear_if_stale(other, destination, log)]
                if any((other / "new").exists() for other in live):
                    break
                if not live and os.path.samestat(os.fstat(lock.fileno()), os.stat(root / "lock")):
                    (root / "new").mkdir()
                    attempt.pop_all()
                    stack.callback(_remove_if_empty, root)  # NFS keeps the folder for as long as its lock is open.
                    stack.callback(lock.close)
                    staging = Staging(root, destination, log, is_one_file=is_one_file)
                    stack.callback(staging.settle)
                    return staging
        time.sleep(random.uniform(0, 0.1))
    raise busy(destination)


def _clear_if_stale(root: Path, destination: Path, log: Log) -> bool:
    """Settle the staging folder of a killed writer. Returns False if its writer is alive."""
    try:
        with open(root / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _settle(root, destination, log)
        _remove_if_empty(root)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    except OSError as error:
        fix = "Delete it if that run has ended."
        if os.path.isdir(root / "replaced"):
            fix = "It holds the files that the run was moving: the old ones in replaced/. Take out what you need."
        log.warn(f"{root} is left from another run ({error.strerror}).", fix)
    return True


def _settle(root: Path, destination: Path, log: Log) -> None:
    """Finish or undo the commit that was under way, unless somebody has put other files in its place since."""
    waiting = next((folder for folder in (root / "incoming", root / "replaced") if _exists(folder, log)), None)
    if waiting is not None:
        names = _files_in(waiting)
        if _was_superseded(waiting, names, destination, log):
            _keep_aside(root, destination, log)
        else:
            _move_files(waiting, names, destination)
    # `incoming` outlives `replaced`, or a kill here would bring the old files back among the new.
    if _exists(root / "replaced", log):
        shutil.rmtree(root / "replaced")
    shutil.rmtree(root, ignore_errors=True)


def _was_superseded(waiting: Path, names: Sequence[str], destination: Path, log: Log) -> bool:
    if any(_exists(destination / name, log) for name in names):
        return True
    if not any(any(completes_folder(name)) for name in names):
        return False
    # Weights under another name would hide the waiting ones, or be hidden by them.
    interrupted = waiting.stat().st_ctime_ns
    indexes = "".join((waiting / name).read_text(errors="replace") for name in names if name.endswith(".index.json"))
    weights = (
        name for name in _names_in(destination, log) if any(completes_folder(name)) and f'"{name}"' not in indexes
    )
    return any(os.lstat(destination / name).st_ctime_ns > interrupted for name in weights)


def _keep_aside(root: Path, destination: Path, log: Log) -> None:
    candidates = (root.with_name(f"interrupted-{number}-{destination.name[:32]}") for number in itertools.count(1))
    aside = next(path for path in candidates if not _exists(path, log))
    aside.mkdir()
    for part in ("replaced", "incoming"):
        if _exists(root / part, log):
            os.rename(root / part, aside / part)
    message = (
        f"An earlier job was killed while it replaced files in {destination}, and others have been put there since. "
        f"They stay; the files that the job was moving are in {aside}."
    )
    log.warn(message, code="interrupted_commit")


def _resolved(destination: Path) -> Path:
    """Follow a link to a folder. A link to a file is itself replaced: the Hub cache shares its targets."""
    if os.path.isfile(destination):
        return Path(os.path.realpath(destination.parent), destination.name)
    return Path(os.path.realpath(destination))


def _prefix(destination: Path, kind: str = "") -> str:
    # Cut short to fit the limit on a name's length; the digest keeps long names apart.
    digest = hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:16]
    return f".{destination.name[:32]}{STAGING_MARK}{kind}{digest}-"


def _staging_parent(destination: Path) -> Path:
    """Return the destination's parent, unless files made there could not be moved in, or would get other rights."""
    parent = destination.parent
    if not destination.is_dir():
        return parent
    is_apart = _is_mount(destination) or not os.access(parent, os.W_OK)
    return destination if is_apart or _inherited_rights(destination) != _inherited_rights(parent) else parent


def _inherited_rights(folder: Path) -> tuple[int | None, bytes]:
    """Return the group and the access list that the folder gives to new files."""
    status, access_list = folder.stat(), b""
    with suppress(OSError, AttributeError):
        access_list = os.getxattr(folder, "system.posix_acl_default")
    return status.st_gid if status.st_mode & stat.S_ISGID else None, access_list


def _is_mount(folder: Path) -> bool:
    return _is_across_mounts(folder.parent, folder) or os.path.ismount(folder)


def _is_across_mounts(source: Path, target: Path) -> bool:
    """Count bind mounts too: they share a device with their parent, yet a rename cannot enter them."""
    try:
        os.rename(source / f"{STAGING_MARK}absent", target / f"{STAGING_MARK}absent")
    except OSError as error:
        return error.errno == errno.EXDEV
    return False


def _require_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        message = f"{folder} cannot be written to."
        raise OutputError("write_failed", message, "Change its permissions, or choose another output.", folder)


def _staging_folders(destination: Path, prefix: str, log: Log) -> list[Path]:
    folders = (destination.parent, destination)
    return [folder / name for folder in folders for name in _names_in(folder, log) if name.startswith(prefix)]


def _names_in(folder: Path, log: Log) -> list[str]:
    """List a folder. One that may be written but not read, as a drop box, counts as empty."""
    is_drop_box = os.access(folder, os.W_OK) and not os.access(folder, os.R_OK)
    return [] if is_drop_box else retrying(partial(os.listdir, folder), folder, log) or []


def _exists(path: Path, log: Log) -> bool:
    return retrying(partial(os.lstat, path), path, log) is not None


def _files_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        kinds = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    inner = [f"{name}/{rest}" for name in kinds if kinds[name] for rest in _files_in(folder / name)]
    return [name for name in kinds if not kinds[name]] + inner


def _move_files(source: Path, names: Sequence[str], destination: Path) -> None:
    for name in sorted(names, key=completes_folder):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, destination / name)
    sync_folder(destination)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
