"""A tokenizer's vocabulary and special tokens, from its files alone."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Sequence
from typing import Any

from ckpttools.errors import NotFoundError
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import set_wherever_present
from ckpttools.models.sentencepiece import sentencepiece_tokens
from ckpttools.models.side_files import CONFIG, GENERATION_CONFIG, SideFiles, is_tokenizer_file
from ckpttools.storage.text import parse_json_object
from ckpttools.wording import listed

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_END_OF_MERGES = re.compile(rb"\]\s*\}\s*\}\s*\Z")


def has_vocabulary(files: SideFiles) -> bool:
    settings = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS)
    return any(is_tokenizer_file(n) and "chat_template" not in n and n not in settings for n in files)


def token_ids(files: SideFiles) -> dict[str, int]:
    """Return the id of every token that the files list."""
    tokenizer, _ = _without_merges(files)
    vocab = mapping_of(tokenizer.get("model")).get("vocab") or files.json("vocab.json")
    if not vocab and "vocab.txt" in files:
        lines = files.text("vocab.txt").removesuffix("\n").split("\n")
        vocab = [[line.removesuffix("\r")] for line in lines]
    if not vocab:
        # Under other names, the tokenizer's class shifts the ids or adds to them.
        vocab = [[token] for token in sentencepiece_tokens(files.data("tokenizer.model"))]
    ids: dict[Any, Any] = {entry[0]: index for index, entry in enumerate(vocab)} if isinstance(vocab, list) else vocab
    ids |= files.json(ADDED_TOKENS)
    for index, token in mapping_of(files.json(TOKENIZER_CONFIG).get("added_tokens_decoder")).items():
        ids[mapping_of(token).get("content")] = int(index) if index.isdecimal() else None
    ids |= {token.get("content"): token.get("id") for token in map(mapping_of, tokenizer.get("added_tokens") or [])}
    return {token: index for token, index in ids.items() if isinstance(token, str) and type(index) is int}


def token_count(ids: dict[str, int]) -> int:
    """Return the number of rows that a tokenizer needs. Its ids may have gaps."""
    return max(ids.values(), default=-1) + 1


def special_token(files: SideFiles, role: str) -> str | None:
    """Return the `eos`, `pad` or `bos` token."""
    # transformers lets the map overrule a config without `added_tokens_decoder`.
    config, in_map = files.json(TOKENIZER_CONFIG), files.json(SPECIAL_TOKENS_MAP)
    token = (in_map | config if "added_tokens_decoder" in config else config | in_map).get(f"{role}_token")
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def add_tokens(files: SideFiles, tokens: Sequence[str], first_id: int, *, special: bool) -> SideFiles:
    """Add tokens that are new and distinct, with ids from `first_id` on."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": special}
    entries = {index: {"content": token, **flags} for index, token in enumerate(tokens, first_id)}
    if TOKENIZER in files:
        tokenizer, merges = _without_merges(files)
        added = [{"id": index, **entry} for index, entry in entries.items()]
        tokenizer["added_tokens"] = [*(tokenizer.get("added_tokens") or []), *added]
        text = json.dumps(tokenizer, indent=2, ensure_ascii=False).encode()
        files = files.with_data(TOKENIZER, text[: text.rindex(b'"merges"')] + merges if merges else text)
    config = files.json(TOKENIZER_CONFIG)
    if "added_tokens_decoder" in config:
        decoder = mapping_of(config["added_tokens_decoder"]) | {str(index): entry for index, entry in entries.items()}
        files = files.with_json(TOKENIZER_CONFIG, config | {"added_tokens_decoder": decoder})
    if ADDED_TOKENS in files or TOKENIZER not in files:
        files = files.with_json(ADDED_TOKENS, files.json(ADDED_TOKENS) | {t: i for i, t in enumerate(tokens, first_id)})
    return files


def _without_merges(files: SideFiles) -> tuple[dict[str, Any], memoryview | None]:
    """Parse tokenizer.json but for a final list of merges, which would take 100 MB and more, and return that raw."""
    data = files.data(TOKENIZER)
    merges = _MERGES.search(data) if _END_OF_MERGES.search(data[-200:]) else None
    if merges and 0 <= data.find(b'"added_tokens"') < merges.start() and b'"vocab"' in data[: merges.start()]:
        tokenizer = parse_json_object(data[: merges.end()] + b"]}}", files.path(TOKENIZER))
        return tokenizer, memoryview(data)[merges.start() :]
    return files.json(TOKENIZER), None


def set_eos_token(files: SideFiles, token: str) -> SideFiles:
    """Make `token` the tokenizer's end of sequence, and have generation stop at it as well as at the old ones."""
    ids = token_ids(files)
    if not ids:
        borrow = UseOption("Add {} with a model whose tokenizer has that token, and write a folder.", "config_from")
        raise NotFoundError("no_tokenizer", f"There is no tokenizer in which {token!r} could end a sequence.", borrow)
    if token not in ids:
        similar = difflib.get_close_matches(token, [known for known in ids if len(known) > 2 and known[0] in "<["])
        fix = f"Did you mean {listed(map(repr, similar))}?" if similar else "Check its spelling in tokenizer.json."
        raise NotFoundError("unknown_token", f"The tokenizer has no token {token!r}.", fix)
    files = files.with_json(TOKENIZER_CONFIG, files.json(TOKENIZER_CONFIG) | {"eos_token": token})
    if SPECIAL_TOKENS_MAP in files:
        files = files.with_json(SPECIAL_TOKENS_MAP, files.json(SPECIAL_TOKENS_MAP) | {"eos_token": token})
    return stop_generation_at(files, ids[token])


def stop_generation_at(files: SideFiles, eos_id: int) -> SideFiles:
    if CONFIG not in files:
        return files
    config = files.json(CONFIG)
    # Without a generation config, transformers takes these from the model's.
    inherited = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
    generation = files.json(GENERATION_CONFIG) if GENERATION_CONFIG in files else inherited
    old = generation.get("eos_token_id")
    stops = list(dict.fromkeys([eos_id, *(old if isinstance(old, list) else [] if old is None else [old])]))
    files = files.with_json(GENERATION_CONFIG, generation | {"eos_token_id": stops if stops[1:] else eos_id})
    set_wherever_present(config, "eos_token_id", eos_id)
    return files.with_json(CONFIG, config)
