"""Compile the optional C kernel: as a hook of the wheel's build, or in place with `python build_kernel.py`."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent
SOURCE = ROOT / "ckpttools/tensors/kernel.c"
MODULE = "ckpttools/tensors/_kernel.abi3.so"
# Only the multiply-adds that the source asks for are fused, so every compiler gives the same bits.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-fast-math", "-fPIC"]


def compiler() -> list[str]:
    """Return $CC, or the compiler that built Python if this machine has it, or `cc`."""
    pythons = shlex.split(sysconfig.get_config_var("CC") or "cc")
    return shlex.split(os.environ.get("CC", "")) or (pythons if shutil.which(pythons[0]) else ["cc"])


def compile_kernel(target: Path) -> bool:
    """Build the module at `target`. If that fails, say why and return False."""
    linking = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    headers = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    command = [*compiler(), *shlex.split(os.environ.get("CFLAGS", "")), *FLAGS, *linking, *headers, str(SOURCE)]
    # A running process may have the old file mapped, so it is unlinked rather than overwritten.
    target.unlink(missing_ok=True)
    try:
        subprocess.run([*command, "-o", str(target)], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"The C kernel was not built, so numpy will do its work: {error}", file=sys.stderr)
        return False
    return True


def get_build_hook() -> type:
    """Return the hook for hatchling, which is installed only while a wheel is built."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelHook(BuildHookInterface):
        def initialize(self, version, build_data):
            self.scratch = tempfile.TemporaryDirectory()
            built = Path(self.scratch.name, "kernel.so")
            if version == "editable":
                compile_kernel(ROOT / MODULE)
            elif compile_kernel(built):
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data["force_include"][str(built)] = MODULE
                build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")

        def finalize(self, version, build_data, artifact_path):
            self.scratch.cleanup()

    return KernelHook


if __name__ == "__main__":
    sys.exit(not compile_kernel(ROOT / MODULE))
