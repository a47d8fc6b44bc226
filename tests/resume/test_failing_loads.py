import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.hook_folder import HookFolder
from tests.resume.launching import PYTHON, SCRIPTS


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="the faults come from a preloaded library"
)
def test_loads_that_fail_in_the_kernel_are_repeated_with_plain_reads(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "faults.so", SCRIPTS / "failing_storage.c"], check=True)
    tensors = {"weight": torch.randn(300, 70), "half": torch.randn(5).bfloat16(), "count": torch.arange(3)}
    (tmp_path / "flaky").mkdir()
    torch.save(tensors, tmp_path / "sound.pt")
    torch.save(tensors, tmp_path / "flaky" / "zip.pt")
    torch.save(tensors, tmp_path / "flaky" / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(tensors, tmp_path / "flaky" / "model.safetensors")

    def outcomes(hook):
        environment = hook.environment() | {"LD_PRELOAD": str(tmp_path / "faults.so")}
        subprocess.run([PYTHON, SCRIPTS / "load_files.py"], cwd=tmp_path, env=environment, check=True)
        return json.loads((tmp_path / "outcomes.json").read_text())

    unaided = outcomes(HookFolder(tmp_path / "watching", Settings()))
    resuming = HookFolder(tmp_path / "resuming", Settings(run=str(tmp_path), checkpoint=str(tmp_path / "flaky")))
    aided = outcomes(resuming)

    assert "[Errno 14]" in unaided["torch"]
    assert "No such device" in unaided["load_file"]
    assert "same" not in unaided.values()
    assert aided.pop("missing").startswith("FileNotFoundError")
    assert aided == dict.fromkeys(aided, "same")
    assert len({event["message"] for event in resuming.new_events()}) == 3
