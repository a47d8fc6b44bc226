"""An output on the Hub: checked before the work, and made in one commit on the parent that the job saw."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from ckpttools.errors import OutputError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.storage.store import Manifest, Share, completes_folder
from ckpttools.storage.stores.hub.address import COMMIT_ID, MAIN, HubAddress
from ckpttools.storage.stores.hub.failures import cause_of, denied, explaining, patiently, status_of
from ckpttools.storage.stores.hub.snapshot import Snapshot, ask_hub, client
from ckpttools.storage.stores.hub.upload import Addition, Ticket, addition_of, offer, require_room
from ckpttools.storage.stores.request import HubOptions
from ckpttools.wording import counted

_SUMMARY = "Upload with ckpt"


class HubTransaction:
    """The Hub has no lock, so a second writer is found by the commit. Nothing is created before `prepare`."""

    early_names = ()
    reads_back = False

    def __init__(
        self,
        destination: Path,
        options: HubOptions,
        look_up: Callable[[HubAddress], Snapshot | None],
        log: Log,
        *,
        is_one_file: bool,
    ) -> None:
        self._destination = destination
        self._address = address = _output_address(destination, is_one_file=is_one_file)
        self._options = options
        self._log = log
        self._api = client(options)
        self._repo, self._branch = address.repo, address.revision or MAIN
        folder = address.key.rpartition("/")[0] if is_one_file else address.key
        self._prefix = f"{folder}/" if folder else ""
        self._added: set[str] = set()
        self._removed: set[str] = set()
        with explaining(self._repo, is_writing=True):
            self._require_token()
            self._parent = look_up(address)
            self._has_repo = bool(self._parent or look_up(HubAddress(self._repo)))
            self._require_place()
            self._require_right()

    def prepare(self, manifest: Manifest) -> Ticket:
        require_room(largest := max(manifest.sizes.values(), default=0))
        self._added = {self._prefix + name for name in manifest.sizes}
        with explaining(self._repo, is_writing=True):
            if self._parent is None:
                self._parent = self._create()
                self._removed = set(self._parent.sizes)
            names = [addition_of(name, b"") for name in sorted(self._added)]
            patiently(lambda: offer(names, self._repo, self._branch, self._options))
        self._removed |= {self._prefix + name for name in manifest.replacing}
        return Ticket(self._repo, self._branch, self._prefix, largest)

    def read_back(self, own: Share) -> Path:
        raise NotImplementedError("A file that belongs to no commit cannot be read.")

    def commit(self, own: Share, others: Callable[[], Sequence[object]]) -> None:
        from huggingface_hub import CommitOperationDelete

        additions = [each for receipt in (own.release(), *others()) for each in cast("list[Addition]", receipt)]
        assert self._parent is not None
        assert {each.path_in_repo for each in additions} == self._added
        deletions = [CommitOperationDelete(name, is_folder=False) for name in sorted(self._removed - self._added)]
        with explaining(self._repo, is_writing=True):
            if ".gitignore" in self._added:  # Old releases apply it to the rest of the same commit.
                offer(additions, self._repo, self._branch, self._options)
            commit = self._send(additions, deletions, self._parent.commit)
        self._options.seen.snapshots.pop(self._address.version, None)
        self._log.note(f"{self._destination} is commit {commit[:7]}, with {counted(len(additions), 'new file')}.")

    def _send(self, additions: list[Addition], deletions: Sequence[object], parent: str) -> str:
        """Make the commit and return its id. Repeating is safe, since only one can have this parent."""
        operations, failures = [*deletions, *additions], []

        def attempt() -> str:
            try:
                made = self._api.create_commit(
                    self._repo, operations, commit_message=_SUMMARY, revision=self._branch, parent_commit=parent
                )
            except Exception as error:
                failures.append(error)
                raise
            return str(made.oid)

        try:
            return patiently(attempt, reconnect=True)
        except Exception as error:
            # Without a plain refusal, the commit may have been made and only the answer lost.
            if any((status_of(failure) or 500) >= 500 for failure in failures):
                try:
                    now = ask_hub(self._address, self._options)
                except Exception:
                    message = (
                        f"The Hub did not say whether it made the commit to {self._destination}: {cause_of(error)}."
                    )
                    fix = "Look at the repository, which has all of the output or none of it."
                    raise OutputError("hub_unreachable", message, fix, self._destination) from None
                if now.commit != parent and all(_holds(now, each) for each in additions):
                    return now.commit
            if status_of(error) in (409, 412):
                raise self._second_writer() from None
            raise

    def _require_token(self) -> None:
        import huggingface_hub

        if not (self._options.token or huggingface_hub.get_token()):
            raise denied(self._repo, "no Hub token is set")

    def _require_place(self) -> None:
        """Raise if the address leads through a file, names a tag, or could mean two things."""
        address, destination = self._address, self._destination
        if self._parent is None and address.revision not in (None, MAIN) and address.key:
            whole = replace(address, revision=f"{address.revision}/{address.key}", key="")
            message = f"{self._repo} has no branch {address.revision!r}, so {destination} could mean two things."
            raise UsageError(message, f"For a branch with a slash, write {whole.url}. For a path, create the branch.")
        for above in Path(address.key).parents:
            if self._parent and str(above) in self._parent.sizes:
                message = f"{destination} cannot be created, because {above} is a file."
                raise OutputError("write_failed", message, "Choose another output path.", destination)
        if self._parent and self._branch != MAIN and not self._branch.startswith("refs/pr/"):
            refs = patiently(lambda: self._api.list_repo_refs(self._repo))
            if self._branch not in (branch.name for branch in refs.branches):
                raise _not_a_branch(destination)

    def _require_right(self) -> None:
        """Raise if the token cannot write there, as far as that shows without creating anything."""
        if self._has_repo:
            # Offering an empty file uploads nothing, and needs the right to write.
            trial, branch = [addition_of("config.json", b"")], self._branch if self._parent else MAIN
            patiently(lambda: self._api.preupload_lfs_files(self._repo, trial, revision=branch))
            return
        try:
            user = self._api.whoami()
        except Exception as error:
            if status_of(error) == 401:
                raise denied(self._repo, "the Hub does not accept the token") from None
            return  # The Hub rations this call. Creating the repository settles it.
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        owners = {str(each.get("name")).lower() for each in (user, *user.get("orgs", ()))}
        if role == "read":
            raise denied(self._repo, "the token is read-only")
        if role == "write" and (owner := self._repo.partition("/")[0]).lower() not in owners:
            raise denied(self._repo, f"the token is {user.get('name')}'s, who is no member of {owner}")

    def _create(self) -> Snapshot:
        """Create the repository or the branch, and return its commit, which holds no model."""
        try:
            if not self._has_repo:
                self._api.create_repo(self._repo, private=True)
                self._log.note(f"{self._repo} is a new, private repository.")
            # Starting from main's head, a branch would load main's weights until the commit.
            first = self._api.list_repo_commits(self._repo)[-1].commit_id
            start = ask_hub(HubAddress(self._repo, first), self._options)
            if any(any(completes_folder(name)) for name in start.sizes):
                message = f"{self._repo} has no branch {self._branch!r}, and a new one would start with a model."
                fix = ("Create the branch on the Hub.", UseOption("Then pass {}.", "overwrite"))
                raise OutputError("write_failed", message, fix, self._destination)
            if self._branch != MAIN:
                self._api.create_branch(self._repo, branch=self._branch, revision=first)
        except Exception as error:
            if status_of(error) == 409:
                raise self._second_writer() from None
            raise
        return start

    def _second_writer(self) -> OutputError:
        message = f"Something else wrote to {self._repo} while this job ran. That stays, and nothing was committed."
        fix = "Choose another output, or run the command again. What was uploaded is not sent twice."
        return OutputError("output_exists", message, fix, self._destination)


def require_revision_used(destination: Path, options: HubOptions) -> None:
    """Raise if the revision can only have been meant for the output, which would go to another branch."""
    if options.revision and not options.seen.took_revision:
        meant = replace(HubAddress.of(destination), revision=options.revision).url
        message = f"The revision {options.revision!r} is for a source on the Hub, and no source takes it."
        raise UsageError(message, (UseOption("Leave out {}.", "revision"), f"To write to that branch, give {meant}."))


def _output_address(destination: Path, *, is_one_file: bool) -> HubAddress:
    address = HubAddress.of(destination)
    if "/" not in address.repo:
        raise UsageError(f"{destination} names no owner.", "Write the output as hf://OWNER/NAME.")
    if is_one_file and not address.key:
        message = f"The output is one file, and {destination} is a repository."
        raise UsageError(message, "Name the file inside it, as in hf://OWNER/NAME/model.safetensors.")
    if "@" in address.key:
        fix = "A branch goes straight after the name, as in hf://OWNER/NAME@BRANCH/PATH."
        raise UsageError(f"{destination} has an @ in its path.", fix)
    if COMMIT_ID.fullmatch(address.revision or ""):
        raise _not_a_branch(destination)
    return address


def _not_a_branch(destination: Path) -> UsageError:
    return UsageError(f"{destination} names a tag or a commit, which cannot be written to.", "Name a branch.")


def _holds(snapshot: Snapshot, addition: Addition) -> bool:
    small = addition.path_or_fileobj
    git_id = hashlib.sha1(b"blob %d\0%b" % (addition.upload_info.size, small), usedforsecurity=False).hexdigest()
    return snapshot.digests.get(addition.path_in_repo) in (addition.upload_info.sha256.hex(), git_id)
