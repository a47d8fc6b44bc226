"""A tokenizer's vocabulary and special tokens, from its files alone."""

from __future__ import annotations

import difflib
from typing import Any

from ckpttools.errors import NotFoundError
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.model_config import set_wherever_present
from ckpttools.layouts.side_files import CONFIG, GENERATION_CONFIG, SideFiles
from ckpttools.wording import listed

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"


def token_ids(files: SideFiles) -> dict[str, int]:
    """Every token that the JSON and text files list. A SentencePiece model is not opened."""
    tokenizer = files.json("tokenizer.json")
    vocab = mapping_of(tokenizer.get("model")).get("vocab") or files.json("vocab.json")
    if not vocab and "vocab.txt" in files:
        lines = files.contents["vocab.txt"].decode("utf-8-sig", "replace").removesuffix("\n").split("\n")
        vocab = [[line.removesuffix("\r")] for line in lines]
    ids: dict[Any, Any] = {entry[0]: index for index, entry in enumerate(vocab)} if isinstance(vocab, list) else vocab
    ids |= files.json("added_tokens.json")
    for index, token in mapping_of(files.json(TOKENIZER_CONFIG).get("added_tokens_decoder")).items():
        ids[mapping_of(token).get("content")] = int(index) if index.isdecimal() else None
    ids |= {token.get("content"): token.get("id") for token in map(mapping_of, tokenizer.get("added_tokens") or [])}
    return {token: index for token, index in ids.items() if isinstance(token, str) and type(index) is int}


def set_eos_token(files: SideFiles, token: str) -> None:
    """Make `token` the tokenizer's end of sequence, and have generation stop at it as well as at the old ones."""
    ids = token_ids(files)
    if not ids:
        fix = "Add `--config-from` with a model whose tokenizer has that token, and write a folder."
        raise NotFoundError("no_tokenizer", "`--eos-token` needs a tokenizer, and there is none.", fix)
    if token not in ids:
        similar = difflib.get_close_matches(token, [known for known in ids if len(known) > 2 and known[0] in "<["])
        fix = f"Did you mean {listed(map(repr, similar))}?" if similar else "Check its spelling in tokenizer.json."
        raise NotFoundError("unknown_token", f"The tokenizer has no token {token!r}.", fix)
    files.set_json(TOKENIZER_CONFIG, files.json(TOKENIZER_CONFIG) | {"eos_token": token})
    if SPECIAL_TOKENS_MAP in files:
        files.set_json(SPECIAL_TOKENS_MAP, files.json(SPECIAL_TOKENS_MAP) | {"eos_token": token})
    stop_generation_at(files, ids[token])


def stop_generation_at(files: SideFiles, eos_id: int) -> None:
    if CONFIG not in files:
        return
    config = files.json(CONFIG)
    # Without a generation config, transformers takes these from the model's.
    inherited = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
    generation = files.json(GENERATION_CONFIG) if GENERATION_CONFIG in files else inherited
    old = generation.get("eos_token_id")
    stops = list(dict.fromkeys([eos_id, *(old if isinstance(old, list) else [] if old is None else [old])]))
    files.set_json(GENERATION_CONFIG, generation | {"eos_token_id": stops if stops[1:] else eos_id})
    set_wherever_present(config, "eos_token_id", eos_id)
    files.set_json(CONFIG, config)
