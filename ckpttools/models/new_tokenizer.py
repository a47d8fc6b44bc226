"""Putting another tokenizer beside a model, and making the model's configs agree with it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpttools.log import Log
from ckpttools.models.config import Config, can_generate, set_wherever_present, text_config
from ckpttools.models.sentencepiece import sentencepiece_tokens
from ckpttools.models.side_files import CONFIG, GENERATION_CONFIG, SideFiles, is_tokenizer_file
from ckpttools.models.tokenizer import (
    ADDED_TOKENS,
    TOKENIZER_CONFIG,
    has_vocabulary,
    special_token,
    stop_generation_at,
    token_ids,
)
from ckpttools.wording import listed

ROLES = ("eos", "pad", "bos")
_PIECES = "tokenizer.model"

# These families number the positions from the pad id, so another one would change what they compute.
_POSITIONS_FOLLOW_PAD = re.compile(r"roberta|camembert|longformer|mpnet|data2vec-text|luke|xmod|esm|m2m_100|nllb|xglm")


def overlay(model: SideFiles, newer: SideFiles, log: Log) -> SideFiles:
    """Lay newer files over the model's. Its config and code stay, and two vocabularies never mix."""
    replaces_vocabulary, replaces_template = has_vocabulary(newer), _has_chat_template(newer)

    def survives(name: str) -> bool:
        if "chat_template" in name and is_tokenizer_file(name):
            return not replaces_template
        return not (replaces_vocabulary and is_tokenizer_file(name))

    code = [name for name in newer if name.endswith(".py") and name in model]
    if changed := [name for name in code if newer.data(name) != model.data(name)]:
        log.warn(f"{newer.path(changed[0])} differs from {model.path(changed[0])}, which is the one that is copied.")
    files = model.only(filter(survives, model)) | newer.without(CONFIG, *code)
    files = readable_by_old_releases(_with_sentencepiece(files, model))
    if dropped := [name for name in model if name not in files]:
        log.note(f"Not copied, since they belong to the earlier tokenizer: {listed(dropped)}.")
    if replaces_template or not _has_chat_template(model) or not newer.has_tokenizer:
        return files
    if template := model.json(TOKENIZER_CONFIG).get("chat_template"):
        files = files.with_json(TOKENIZER_CONFIG, files.json(TOKENIZER_CONFIG) | {"chat_template": template})
    log.note("The new tokenizer has no chat template, so the model's own is kept.")
    return files


def adopt_special_tokens(
    files: SideFiles, before: SideFiles, ids: dict[str, int], roles: Sequence[str], log: Log
) -> SideFiles:
    """Bring the eos, pad and bos ids in both configs into line with the tokenizer in `files`.

    The config must have its final `vocab_size` already.
    """
    for role in roles:
        token, key, config = special_token(files, role), f"{role}_token_id", files.json(CONFIG)
        if token is None or token not in ids or _has_no_row(ids[token], config):
            continue
        stated, generation = _as_list(_stated(config, key)), files.json(GENERATION_CONFIG)
        is_stated = ids[token] in stated
        is_new = token != special_token(before, role) or not (is_stated or token_ids(before).get(token) == ids[token])
        if role == "eos" and (generation or can_generate(config)):
            stops = _as_list(generation.get(key)) if generation else stated
            if ids[token] not in stops or (is_new and not is_stated):
                files = stop_generation_at(files, ids[token])
                log.note(f"Generation now stops at {token!r} (id {ids[token]}).")
        elif role == "pad" and _POSITIONS_FOLLOW_PAD.search(str(config.get("model_type"))):
            continue
        elif is_new or role == "pad":
            if not is_stated:
                set_wherever_present(config, key, ids[token])
                files = files.with_json(CONFIG, config)
                log.note(f"The {role} token is {token!r} (id {ids[token]}).")
            if generation:
                files = files.with_json(GENERATION_CONFIG, generation | {key: ids[token]})
    return _drop_pad_without_row(files, before.json(CONFIG), log)


def _with_sentencepiece(files: SideFiles, model: SideFiles) -> SideFiles:
    """Keep the model's SentencePiece file, which llama.cpp reads, if the new tokenizer only adds to its vocabulary."""
    if _PIECES in files or not (pieces := sentencepiece_tokens(model.data(_PIECES))):
        return files
    ids = token_ids(files)
    if any(ids.get(token) != index for token, index in token_ids(model).items()):
        return files
    # A reader of that file learns of further tokens only from this one.
    added = {token: index for token, index in ids.items() if index >= len(pieces)}
    return (files.with_json(ADDED_TOKENS, added | files.json(ADDED_TOKENS)) if added else files) | model.only([_PIECES])


def readable_by_old_releases(files: SideFiles) -> SideFiles:
    """Restate what only transformers 5 reads. Version 4, which llama.cpp's converter uses, fails on it."""
    config = files.json(TOKENIZER_CONFIG)
    if isinstance(extra := config.get("extra_special_tokens"), list):
        known = config.get("additional_special_tokens") or []
        config["additional_special_tokens"] = [*known, *(token for token in extra if token not in known)]
        del config["extra_special_tokens"]
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return files.with_json(TOKENIZER_CONFIG, config) if config else files


def _drop_pad_without_row(files: SideFiles, old_config: Config, log: Log) -> SideFiles:
    """Unset a pad id whose row was cut. It is the embedding's `padding_idx`, so the model could not be built."""
    key, config, generation = "pad_token_id", files.json(CONFIG), files.json(GENERATION_CONFIG)

    def was_cut(token_id: object) -> bool:
        return _has_no_row(token_id, config) and not _has_no_row(token_id, old_config)

    if was_cut(generation.get(key)):
        files = files.with_json(GENERATION_CONFIG, generation | {key: None})
    if not was_cut(stated := _stated(config, key)):
        return files
    set_wherever_present(config, key, None)
    log.note(f"The model has no row for its pad id {stated}, so {key} is now null.")
    return files.with_json(CONFIG, config)


def _has_no_row(token_id: object, config: Config) -> bool:
    rows = text_config(config).get("vocab_size")
    return type(token_id) is int and type(rows) is int and token_id >= rows


def _has_chat_template(files: SideFiles) -> bool:
    in_file = any("chat_template" in name and is_tokenizer_file(name) for name in files)
    return in_file or bool(files.json(TOKENIZER_CONFIG).get("chat_template"))


def _stated(config: Config, key: str) -> object:
    return text_config(config).get(key) if config.get(key) is None else config[key]


def _as_list(ids: object) -> list[object]:
    return ids if isinstance(ids, list) else [ids]
