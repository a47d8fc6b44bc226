"""Fitting a model to a tokenizer that has more tokens, or to a number of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.model import Model
from ckpttools.models.new_tokenizer import ROLES, adopt_special_tokens, overlay
from ckpttools.models.side_files import CONFIG, SideFiles
from ckpttools.models.tokenizer import add_tokens, has_vocabulary, token_count, token_ids
from ckpttools.models.vocabulary import find_vocabulary, resize_vocabulary
from ckpttools.wording import counted, listed


def with_tokens(
    model: Model, tokenizer: SideFiles | None, tokens: Sequence[str], log: Log, *, special: bool
) -> tuple[SideFiles, dict[str, int]]:
    """Return the model's side files under another tokenizer and with more tokens, and the id of every token."""
    files = model.side_files if tokenizer is None else overlay(model.side_files, tokenizer, log)
    ids = token_ids(files)
    if tokens and not (has_vocabulary(files) and ids):
        fix = UseOption("Pass {} as well.", "tokenizer")
        raise NotFoundError("no_tokenizer", f"{model.path} has no tokenizer to add tokens to.", fix, model.path)
    if known := [token for token in tokens if token in ids]:
        log.note(f"Already in the tokenizer: {listed(map(repr, known))}.")
    if new := [token for token in dict.fromkeys(tokens) if token not in ids]:
        files = add_tokens(files, new, token_count(ids), special=special)
        ids |= {token: index for index, token in enumerate(new, token_count(ids))}
        log.note(f"Added {listed(f'{token!r} (id {ids[token]})' for token in new)}.")
    old = {} if tokenizer is None else token_ids(model.side_files)
    if moved := [token for token, index in old.items() if ids.get(token) != index]:
        log.warn(
            f"The new tokenizer drops or renumbers {counted(len(moved), 'token')} of the old one "
            f"({listed(map(repr, moved), 3)}). Rows are not moved, so those ids keep their old meaning to the model."
        )
    return files, ids


def resized(
    model: Model, files: SideFiles, ids: dict[str, int], exact: int | None, multiple: int, log: Log, *, is_new: bool
) -> Model:
    """Return the model with those side files and a row for each id. `is_new` says that the tokenizer is another."""
    config, tensors, tokens = files.json(CONFIG), dict(model.tensors), token_count(ids)
    vocabulary = find_vocabulary(tensors, config)
    if vocabulary is None:
        message = f"{model.path} has no token embedding, or has several."
        raise UnsupportedError("no_embedding", message, "Resize it with transformers, if it reads text.", model.path)
    if exact is not None and exact < tokens:
        message = f"The tokenizer has {tokens} tokens, more than the {exact} rows that were asked for."
        raise MismatchError(
            "too_few_rows", message, UseOption("Ask for at least {}.", "vocab_size", tokens), model.path
        )
    rows = -(-(exact or max(tokens, vocabulary.rows)) // multiple) * multiple
    resize_vocabulary(tensors, config, vocabulary, rows, model.path)
    if rows == vocabulary.rows:
        log.note(f"The model's {rows} rows are enough for {counted(tokens, 'token')}, and stay as they are.")
    else:
        filling = " The new ones are the mean of the old, and need training." if rows > vocabulary.rows else ""
        log.note(f"Resized from {vocabulary.rows} to {rows} rows.{filling}")
    files = adopt_special_tokens(files.with_json(CONFIG, config), model.side_files, ids, ROLES if is_new else (), log)
    model = model.with_origin(details={"vocab_size": rows, "tokens": tokens or None}, dtype=None)
    return replace(model, tensors=tensors, side_files=files)
