"""safetensors: every load goes through `safe_open`, which maps the file."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

from .buffered import PlainReader, access_failure
from .patching import Patches, need
from .session import Session

_TORCH_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


def patch_safetensors(safetensors: Any, patches: Patches, session: Session) -> None:
    if not session.resuming:
        return
    library_open = need(safetensors, "safe_open")

    class RetryingOpen:
        """The library's handle until the storage fails, and a `PlainFile` from then on."""

        def __init__(self, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> None:
            self._path, self._framework, self._device = os.fspath(filename), framework, device
            try:
                self._handle = library_open(filename, framework=framework, device=device, **options)
            except Exception as error:
                self._fall_back(error)

        def _fall_back(self, error: Exception) -> None:
            cause = access_failure(error)
            if cause is None or self._framework not in ("pt", "torch", "pytorch") or not os.path.isfile(self._path):
                raise error
            message = f"safetensors failed on {self._path} ({cause}), so it was read again with plain reads."
            session.warn(message, every_rank=True)
            self._handle = PlainFile(self._path, self._device)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            getattr(self._handle, name)  # Callers probe for the methods of newer releases.

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return getattr(self._handle, name)(*args, **kwargs)
                except Exception as error:
                    self._fall_back(error)
                return getattr(self._handle, name)(*args, **kwargs)

            return call

        def __enter__(self) -> RetryingOpen:
            return self

        def __exit__(self, *details: Any) -> None:
            if not isinstance(self._handle, PlainFile):
                self._handle.__exit__(*details)

    patches.replace(safetensors, "safe_open", RetryingOpen)


class PlainFile:
    """The methods of `safe_open`, one tensor at a time through plain reads."""

    def __init__(self, path: str, device: Any) -> None:
        self._path, self._device = path, device
        length = int.from_bytes(self._read(0, 8), "little")
        self._entries = json.loads(self._read(8, length))
        self._metadata = self._entries.pop("__metadata__", None)
        self._data_start = 8 + length

    def _read(self, offset: int, nbytes: int) -> bytearray:
        with PlainReader(self._path) as reader:
            if offset + nbytes > reader.seek(0, os.SEEK_END):
                raise EOFError(f"{self._path} is cut short")
            data = bytearray(nbytes)
            reader.seek(offset)
            reader.readinto(data)
        return data

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def offset_keys(self) -> list[str]:
        return sorted(self._entries, key=lambda name: self._entries[name]["data_offsets"])

    def metadata(self) -> Any:
        return self._metadata

    def get_tensor(self, name: str) -> Any:
        torch = importlib.import_module("torch")
        entry = self._entries[name]
        start, end = entry["data_offsets"]
        dtype = getattr(torch, _TORCH_DTYPES[entry["dtype"]])
        data = self._read(self._data_start + start, end - start)
        flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
        return flat.reshape(entry["shape"]).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> _PlainSlice:
        return _PlainSlice(self, name, self._entries[name])


class _PlainSlice:
    def __init__(self, file: PlainFile, name: str, entry: dict[str, Any]) -> None:
        self._file, self._name, self._entry = file, name, entry

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> Any:
        return self._file.get_tensor(self._name)[index]
