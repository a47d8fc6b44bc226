"""Which format a file has. Its first bytes decide, never its suffix."""

from __future__ import annotations

from typing import Literal

from ckpttools.errors import UnsupportedError, damaged
from ckpttools.formats.torch_read import LEGACY_MAGIC, TorchFile, read_legacy, read_zip
from ckpttools.formats.zip_read import LOCAL_SIGNATURE
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import require_real_content

Format = Literal["torch-zip", "torch-legacy", "safetensors"]

_HEAD_BYTES = 64
_LEGACY_MAGICS = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def detect_format(file: SourceFile) -> Format:
    head = file.head(_HEAD_BYTES)
    if head.startswith(LOCAL_SIGNATURE) and not _is_safetensors(head):
        return "torch-zip"
    if any(magic in head[:32] for magic in _LEGACY_MAGICS):
        return "torch-legacy"
    if _is_safetensors(head):
        return "safetensors"
    require_real_content(file)
    if not any(head):
        raise damaged(file.path, "starts with zeros where its header should be: its data never reached the disk")
    if file.size < 16:
        raise damaged(file.path, f"is truncated: it has only {file.size} bytes", "truncated")
    if head.startswith(b"GGUF"):
        message = f"{file.path} is a GGUF file, which ckpt does not read."
        raise UnsupportedError("unsupported", message, "Use the model that it was made from.", file.path)
    raise UnsupportedError(
        "unknown_format",
        f"{file.path} is neither a torch file nor a safetensors file: it starts with {head[:12]!r}.",
        "Check the path. If this should be a checkpoint, its start is damaged: copy it again.",
        file.path,
    )


def _is_safetensors(head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{") and head[8:].lstrip()[1:2] in b'"} \n\r\t'


def holds_tensors(file: SourceFile) -> bool:
    """Return True if the file starts as a torch or safetensors file does. Other zip archives do not count."""
    head = file.head(512)
    is_torch_zip = head.startswith(LOCAL_SIGNATURE) and b"/data.pkl" in head
    return is_torch_zip or any(magic in head[:32] for magic in _LEGACY_MAGICS) or _is_safetensors(head)


def read_torch_file(file: SourceFile) -> TorchFile:
    kind = detect_format(file)
    if kind == "safetensors":
        raise damaged(file.path, "is a safetensors file, where a torch file is expected")
    return read_zip(file) if kind == "torch-zip" else read_legacy(file)
