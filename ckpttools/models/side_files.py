"""The files that travel with a model's weights: its configs, its tokenizer, and whatever else lies beside them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import (
    encoding_of,
    json_bytes,
    parse_json_object,
    read_text,
    require_real_content,
    require_small,
)

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_TOKENIZER_FILE = re.compile(
    r"(tokenizer[^/]*|special_tokens_map|added_tokens|tekken|normalizer)\.json|merges\.txt|bpe\.codes"
    r"|(vocab|chat_template|tokenizer\.model)\.[^/]*|[^/]*\.(spm|tiktoken)|additional_chat_templates/.*"
    r"|[^/]*(token|piece|spm|bpe|vocab|text)[^/]*\.model"
)
_CONFIG_FILE = re.compile(r"(generation_|adapter_|[^/]*processor_)?config\.json")

Content = SourceFile | bytes


def is_tokenizer_file(name: str) -> bool:
    return bool(_TOKENIZER_FILE.fullmatch(name))


def is_loaded_with_model(name: str) -> bool:
    """Return True for the configs and tokenizer files that transformers and PEFT read."""
    return is_tokenizer_file(name) or bool(_CONFIG_FILE.fullmatch(name))


class SideFiles(Mapping[str, Content]):
    """An immutable map from names, which may include subfolders, to files on disk or to edited bytes."""

    def __init__(self, contents: Mapping[str, Content] = {}, origins: Mapping[str, SourceFile] = {}) -> None:
        self._contents = dict(contents)
        own = {name: content for name, content in contents.items() if isinstance(content, SourceFile)}
        self.origins = {name: file for name, file in origins.items() if name in contents} | own
        """The file that each came from, even if it has been edited since."""

    @classmethod
    def of(cls, files: Mapping[str, SourceFile]) -> SideFiles:
        """Check the files that loaders read, and turn their text into the plain UTF-8 that transformers needs."""
        contents: dict[str, Content] = dict(files)
        for name, file in files.items():
            if is_loaded_with_model(name) and (file.size or name.endswith(".json")):
                require_real_content(file)
                if name.endswith((".json", ".jinja")) and encoding_of(file) != "utf-8":
                    contents[name] = read_text(file).encode()
        return cls(contents, files)

    def __getitem__(self, name: str) -> Content:
        return self._contents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    @property
    def has_tokenizer(self) -> bool:
        return any(is_tokenizer_file(name) and "chat_template" not in name for name in self)

    def path(self, name: str) -> Path:
        return self.origins[name].path if name in self.origins else Path(name)

    def data(self, name: str) -> bytes:
        """Return a file's bytes, or none if there is no such file."""
        if isinstance(content := self.get(name, b""), bytes):
            return content
        require_small(content)
        return content.head(content.size)

    def text(self, name: str) -> str:
        return content.decode() if isinstance(content := self[name], bytes) else read_text(content)

    def json(self, name: str) -> dict[str, Any]:
        """Return a new copy of a file's JSON object, which is empty if there is no such file."""
        return parse_json_object(self.data(name), self.path(name)) if name in self else {}

    def with_data(self, name: str, data: bytes) -> SideFiles:
        return SideFiles(self._contents | {name: data}, self.origins)

    def with_json(self, name: str, value: dict[str, Any]) -> SideFiles:
        """Return these files with one changed. A file whose meaning stays the same keeps its bytes."""
        return self if name in self and value == self.json(name) else self.with_data(name, json_bytes(value))

    def only(self, names: Iterable[str]) -> SideFiles:
        return SideFiles({name: self[name] for name in names if name in self}, self.origins)

    def without(self, *names: str) -> SideFiles:
        return self.only(name for name in self if name not in names)

    def __or__(self, winners: SideFiles) -> SideFiles:
        return SideFiles(self._contents | winners._contents, self.origins | winners.origins)

    def filled_from(self, other: SideFiles) -> SideFiles:
        """Return these files and those of `other` that they lack. Two tokenizers are never mixed."""
        keeps_tokenizer = self.has_tokenizer
        return self | other.only(n for n in other if n not in self and not (keeps_tokenizer and is_tokenizer_file(n)))


def same_content(first: SideFiles, second: SideFiles, name: str) -> bool:
    """Compare a file that both have. Only those that loaders read are opened; any other counts as different."""
    return is_loaded_with_model(name) and first.data(name) == second.data(name)
