"""Exits 1 unless two folders of safetensors files hold the same tensors, as the safetensors library reads them."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from safetensors import safe_open


def main() -> None:
    first, second = (
        {
            name: file
            for path in Path(folder).glob("*.safetensors")
            for file in [safe_open(path, "pt")]
            for name in file.offset_keys()
        }
        for folder in sys.argv[1:]
    )
    if not first or first.keys() != second.keys():
        sys.exit("The outputs have different keys.")
    for name in first:
        if not torch.equal(first[name].get_tensor(name), second[name].get_tensor(name)):
            sys.exit(f"The outputs differ in {name}.")
    print(f"The outputs are equal in all {len(first)} tensors.")


if __name__ == "__main__":
    main()
