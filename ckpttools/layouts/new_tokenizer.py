"""Putting another tokenizer beside a model, and making the model's configs agree with it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpttools.errors import NotFoundError
from ckpttools.layouts.model_config import Config, can_generate, set_wherever_present, text_config
from ckpttools.layouts.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    SideFiles,
    is_tokenizer_file,
    read_side_files,
    side_files_to_fetch,
)
from ckpttools.layouts.tokenizer import TOKENIZER_CONFIG, has_vocabulary, special_token, stop_generation_at, token_ids
from ckpttools.storage.hub import HubOptions, StrPath, locate

ROLES = ("eos", "pad", "bos")

# These families number the positions from the pad id, so another one would change what they compute.
_POSITIONS_FOLLOW_PAD = re.compile(r"roberta|camembert|longformer|mpnet|data2vec-text|luke|xmod|esm|m2m_100|nllb|xglm")


def read_tokenizer(source: StrPath, hub: HubOptions) -> SideFiles:
    """What `--tokenizer` names: a folder, a file in it, or a Hub id."""
    path = locate(source, side_files_to_fetch, hub, bare_ids=True)
    files = read_side_files(path if path.is_dir() else path.parent)
    if not has_vocabulary(files):
        fix = "Pass `--tokenizer` the folder that `tokenizer.save_pretrained` wrote."
        raise NotFoundError("no_tokenizer", f"{path} has no tokenizer.json or other vocabulary.", fix, path)
    files.contents = {n: data for n, data in files.contents.items() if is_tokenizer_file(n) or n.endswith(".py")}
    return files


def overlay(model: SideFiles, newer: SideFiles) -> tuple[SideFiles, list[str]]:
    """The model's files under the newer ones, and notes. Its config and code stay; two vocabularies never mix."""
    replaces_vocabulary, replaces_template = has_vocabulary(newer), _has_chat_template(newer)

    def survives(name: str) -> bool:
        if "chat_template" in name:
            return not replaces_template
        return not (replaces_vocabulary and is_tokenizer_file(name))

    files = SideFiles({name: data for name, data in model.contents.items() if survives(name)}, dict(model.origins))
    for name, data in newer.contents.items():
        if name != CONFIG and not (name.endswith(".py") and name in files):
            files.contents[name], files.origins[name] = data, newer.origins[name]
    if replaces_template or not _has_chat_template(model) or not newer.has_tokenizer:
        return files, []
    if template := model.json(TOKENIZER_CONFIG).get("chat_template"):
        files.set_json(TOKENIZER_CONFIG, files.json(TOKENIZER_CONFIG) | {"chat_template": template})
    return files, ["The new tokenizer has no chat template, so the model's own is kept."]


def adopt_special_tokens(
    files: SideFiles, before: SideFiles, ids: dict[str, int], roles: Sequence[str] = ROLES
) -> list[str]:
    """Bring the eos, pad and bos ids in both configs into line with the tokenizer in `files`. Returns notes.

    The config must have its final `vocab_size` already.
    """
    notes = []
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
                stop_generation_at(files, ids[token])
                notes.append(f"Generation now stops at {token!r} (id {ids[token]}).")
        elif role == "pad" and _POSITIONS_FOLLOW_PAD.search(str(config.get("model_type"))):
            continue
        elif is_new or role == "pad":
            if not is_stated:
                set_wherever_present(config, key, ids[token])
                files.set_json(CONFIG, config)
                notes.append(f"The {role} token is {token!r} (id {ids[token]}).")
            if generation:
                files.set_json(GENERATION_CONFIG, generation | {key: ids[token]})
    return notes + _drop_pad_without_row(files, before.json(CONFIG))


def _drop_pad_without_row(files: SideFiles, old_config: Config) -> list[str]:
    """The pad id is the embedding's `padding_idx`, so a model whose row for it was cut cannot even be built."""
    key, config, generation = "pad_token_id", files.json(CONFIG), files.json(GENERATION_CONFIG)

    def was_cut(token_id: object) -> bool:
        return _has_no_row(token_id, config) and not _has_no_row(token_id, old_config)

    if was_cut(generation.get(key)):
        files.set_json(GENERATION_CONFIG, generation | {key: None})
    if not was_cut(stated := _stated(config, key)):
        return []
    set_wherever_present(config, key, None)
    files.set_json(CONFIG, config)
    return [f"The model has no row for its pad id {stated}, so {key} is now null."]


def _has_no_row(token_id: object, config: Config) -> bool:
    rows = text_config(config).get("vocab_size")
    return type(token_id) is int and type(rows) is int and token_id >= rows


def _has_chat_template(files: SideFiles) -> bool:
    in_file = any("chat_template" in name for name in files.contents)
    return in_file or bool(files.json(TOKENIZER_CONFIG).get("chat_template"))


def _stated(config: Config, key: str) -> object:
    return text_config(config).get(key) if config.get(key) is None else config[key]


def _as_list(ids: object) -> list[object]:
    return ids if isinstance(ids, list) else [ids]
