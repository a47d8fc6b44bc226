"""Write the modules that diffusers keeps in fp32, by class: `python -m tools.generate_diffusers_fp32`."""

from __future__ import annotations

import json
from pathlib import Path

import diffusers

TABLE = Path(__file__).parent.parent / "ckpttools/models/families/diffusers_fp32.json"


def kept_modules() -> dict[str, list[str]]:
    classes = {name: getattr(diffusers.models, name) for name in sorted(dir(diffusers.models)) if name[0].isupper()}
    kept = {name: getattr(model, "_keep_in_fp32_modules", None) for name, model in classes.items()}
    return {name: sorted(modules) for name, modules in kept.items() if modules}


if __name__ == "__main__":
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(modules)}" for name, modules in kept_modules().items())
    TABLE.write_text(f"{{\n{rows}\n}}\n")
