"""`ckpt resize-embeddings`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError, UsageError
from ckpttools.jobs.options import WriteOptions, check_options, output_path
from ckpttools.jobs.whole_model import open_whole_model, require_folder_output
from ckpttools.jobs.write_model import WriteResult, write_model
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.new_tokenizer import ROLES, adopt_special_tokens, overlay, read_tokenizer
from ckpttools.layouts.side_files import CONFIG, SideFiles
from ckpttools.layouts.tokenizer import add_tokens as add_to_tokenizer
from ckpttools.layouts.tokenizer import has_vocabulary, token_count, token_ids
from ckpttools.layouts.vocabulary import find_vocabulary, resize_vocabulary
from ckpttools.storage.hub import StrPath
from ckpttools.storage.source import logging_retries
from ckpttools.wording import counted, listed

if TYPE_CHECKING:
    from typing_extensions import Unpack


def resize_embeddings(
    model: StrPath,
    output: StrPath,
    *,
    tokenizer: StrPath | None = None,
    add_tokens: Sequence[str] = (),
    special: bool = False,
    vocab_size: int | None = None,
    pad_to_multiple_of: int | None = None,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Give a model's embedding, head and head bias a row for every token. New rows are the mean of the old ones.

    The tokens are those of `tokenizer`, or of the model's own, followed by `add_tokens`. Spare rows stay unless
    `vocab_size` cuts them. Raises `CkptError`, and then leaves no output.
    """
    settings = check_options(options)
    tokens = [add_tokens] if isinstance(add_tokens, str) else list(add_tokens)
    if tokenizer is None and not tokens and vocab_size is None and pad_to_multiple_of is None:
        fix = "Pass `--tokenizer`, `--add-token`, `--vocab-size` or `--pad-to-multiple-of`."
        raise UsageError("Nothing says what the new size is.", fix)
    if any(number is not None and number < 1 for number in (vocab_size, pad_to_multiple_of)):
        raise UsageError("A size must be at least 1.", "Check `--vocab-size` and `--pad-to-multiple-of`.")
    if vocab_size is not None and vocab_size % (pad_to_multiple_of or 1):
        raise UsageError(f"{vocab_size} rows are no multiple of {pad_to_multiple_of}.", "Leave out one of the sizes.")
    if "" in tokens:
        raise UsageError("A token cannot be empty.", "Check the quoting after `--add-token`.")
    target = require_folder_output(output_path(output))
    with logging_retries() as retries:
        source, own_files = open_whole_model(model, target, settings)
        newer = SideFiles() if tokenizer is None else read_tokenizer(tokenizer, replace(settings.hub, revision=None))
        files, notes = overlay(own_files, newer)
        source.notes += notes
        ids = token_ids(files)
        if tokens:
            _add(tokens, files, ids, source, special)
        if tokenizer is not None:
            _check_old_ids(token_ids(own_files), ids, source)
        resized = _resize(source, files, token_count(ids), vocab_size, pad_to_multiple_of or 1)
        resized.notes += adopt_special_tokens(files, own_files, ids, () if tokenizer is None else ROLES)
        return write_model(resized, files, target, settings, retries)


def _add(tokens: list[str], files: SideFiles, ids: dict[str, int], model: Checkpoint, special: bool) -> None:
    if not (has_vocabulary(files) and ids):
        message = f"{model.path} has no tokenizer to add tokens to."
        raise NotFoundError("no_tokenizer", message, "Pass `--tokenizer` as well.", model.path)
    if known := [token for token in tokens if token in ids]:
        model.notes.append(f"Already in the tokenizer: {listed(map(repr, known))}.")
    if new := [token for token in dict.fromkeys(tokens) if token not in ids]:
        first_id = token_count(ids)
        add_to_tokenizer(files, new, first_id, special=special)
        ids |= {token: index for index, token in enumerate(new, first_id)}
        model.notes.append(f"Added {listed(f'{token!r} (id {ids[token]})' for token in new)}.")


def _check_old_ids(old: dict[str, int], new: dict[str, int], model: Checkpoint) -> None:
    if moved := [token for token, index in old.items() if new.get(token) != index]:
        model.warnings.append(
            f"The new tokenizer drops or renumbers {counted(len(moved), 'token')} of the old one "
            f"({listed(map(repr, moved), 3)}). Rows are not moved, so those ids keep their old meaning to the model."
        )


def _resize(model: Checkpoint, files: SideFiles, tokens: int, exact: int | None, multiple: int) -> Checkpoint:
    config, tensors = files.json(CONFIG), dict(model.tensors)
    vocabulary = find_vocabulary(tensors, config)
    if vocabulary is None:
        message = f"{model.path} has no token embedding, or has several."
        raise UnsupportedError("no_embedding", message, "Resize it with transformers, if it reads text.", model.path)
    if exact is not None and exact < tokens:
        message = f"The tokenizer has {tokens} tokens, more than `--vocab-size` {exact}."
        raise MismatchError("too_few_rows", message, f"Ask for at least {tokens}.", model.path)
    rows = -(-(exact or max(tokens, vocabulary.rows)) // multiple) * multiple
    resize_vocabulary(tensors, config, vocabulary, rows, model.path)
    files.set_json(CONFIG, config)
    if rows == vocabulary.rows:
        model.notes.append(f"The model's {rows} rows are enough for {counted(tokens, 'token')}, and stay as they are.")
    else:
        filling = " The new ones are the mean of the old, and need training." if rows > vocabulary.rows else ""
        model.notes.append(f"Resized from {vocabulary.rows} to {rows} rows.{filling}")
    return replace(model, kind="model", tensors=tensors, details={"vocab_size": rows, "tokens": tokens or None})
