import huggingface_hub.constants
import pytest

from tests.lora.runs import fine_tune, lora


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """PEFT asks the Hub about a base that it cannot find on disk."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def run(tmp_path):
    return fine_tune(tmp_path, lora())
