"""The files that travel with a model's weights: configs, tokenizer, processors and custom code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ckpttools.errors import NotFoundError
from ckpttools.storage.hub import HubOptions, StrPath, locate
from ckpttools.storage.placeholders import refuse_placeholder
from ckpttools.storage.source import SourceFile, list_folder
from ckpttools.storage.text import json_bytes, parse_json_object, read_text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_TEMPLATE_FOLDER = "additional_chat_templates"
_TOKENIZER_PATTERNS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "normalizer.json"),
    *("vocab.*", "merges.txt", "*.model", "tokenizer.model.*", "*.spm", "*.tiktoken", "bpe.codes"),
    *("chat_template.*", f"{_TEMPLATE_FOLDER}/*"),
)
_OTHER_PATTERNS = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, "*processor_config.json")
_DEEPSPEED_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOKENIZER_PATTERNS)


def side_files_to_fetch(names: Iterable[str]) -> list[str]:
    near = (name for name in names if "/" not in name or name.startswith(f"{_TEMPLATE_FOLDER}/"))
    return [
        name
        for name in near
        if is_tokenizer_file(name) or any(fnmatch(name, pattern) for pattern in (*_OTHER_PATTERNS, "*.py"))
        if name not in _DEEPSPEED_SCRIPTS and not name.startswith(".") and not fnmatch(name, "*.bak*")
    ]


@dataclass
class SideFiles:
    """Contents by name, edited in memory before they are written."""

    contents: dict[str, bytes] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.contents

    @property
    def has_tokenizer(self) -> bool:
        return any(is_tokenizer_file(name) and "chat_template" not in name for name in self.contents)

    def json(self, name: str) -> dict[str, Any]:
        """A copy to edit and hand to `set_json`; empty if there is no such file."""
        if name not in self.contents:
            return {}
        return parse_json_object(self.contents[name], self.origins.get(name, Path(name)))

    def set_json(self, name: str, value: dict[str, Any]) -> None:
        """A file whose meaning is unchanged keeps its bytes."""
        if name not in self.contents or value != self.json(name):
            self.contents[name] = json_bytes(value)

    def remove(self, name: str) -> None:
        self.contents.pop(name, None)

    def fill_from(self, other: SideFiles) -> list[str]:
        """Add the files that are absent, and return their names. Two tokenizers are never mixed."""
        keep_tokenizer = self.has_tokenizer
        added = [
            name for name in other.contents if name not in self and not (keep_tokenizer and is_tokenizer_file(name))
        ]
        for name in added:
            self.contents[name], self.origins[name] = other.contents[name], other.origins[name]
        return added


def read_side_files(folder: Path | None) -> SideFiles:
    files = SideFiles()
    if folder is None or not folder.is_dir():
        return files
    templates = list_folder(folder / _TEMPLATE_FOLDER) if (folder / _TEMPLATE_FOLDER).is_dir() else []
    names = side_files_to_fetch(str(p.relative_to(folder)) for p in list_folder(folder) + templates if not p.is_dir())
    # Python files are the model's own code only when a config points to them.
    for name in sorted(names, key=lambda name: name.endswith(".py")):
        has_code = any(b'"auto_map"' in data for other, data in files.contents.items() if other.endswith("config.json"))
        if has_code or not name.endswith(".py"):
            files.contents[name], files.origins[name] = _read_side_file(folder / name), folder / name
    return files


def read_config_source(source: StrPath, hub: HubOptions) -> SideFiles:
    """What `--config-from` names: a folder, a file in it, or a Hub id."""
    path = locate(source, side_files_to_fetch, hub, bare_ids=True)
    files = read_side_files(path if path.is_dir() else path.parent)
    if path.is_file() and path.suffix == ".json" and path.name not in files:
        files.contents[CONFIG], files.origins[CONFIG] = _read_side_file(path), path
    if not files.contents:
        message = f"{path} has no config.json and no tokenizer."
        raise NotFoundError("not_found", message, "Pass `--config-from` the model that the training began with.", path)
    return files


def _read_side_file(path: Path) -> bytes:
    file = SourceFile(path)
    if file.size or path.suffix == ".json":
        refuse_placeholder(file)
    # transformers cannot read JSON that starts with a byte-order mark.
    if path.suffix in (".json", ".jinja") and file.head(2) in (b"\xef\xbb", b"\xff\xfe", b"\xfe\xff"):
        return read_text(path).encode()
    return bytes(file.read(0, file.size))
