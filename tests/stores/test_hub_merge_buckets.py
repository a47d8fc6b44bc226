"""Merges whose adapter, base or output is in a bucket."""

import pytest

import ckpttools
from tests.stores.hub_server import files_of
from tests.stores.test_hub_merge import configure
from tests.stores.test_hub_source import BASE, failure
from tests.support import SAMPLES


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ckpttools.zero_to_fp32(SAMPLES / "lora-added-tokens/checkpoint-100", "a/b/adapter", as_adapter=True).output


@pytest.mark.parametrize("name", ["{}/models/base", "models/base", "../models/base"])
def test_the_base_is_found_in_the_bucket_and_the_output_goes_beside_the_adapter(s3, adapter, tmp_path, name):
    s3.upload(BASE, "models/base")
    configure(adapter, base_model_name_or_path=name.format(s3.url))
    result = ckpttools.merge_lora(s3.upload(adapter, "run/adapter"))

    assert str(result.output) == f"{s3.url}/run/merged-adapter"
    wanted = files_of(ckpttools.merge_lora(adapter, BASE).output)
    assert files_of(s3.download("run/merged-adapter", tmp_path / "got")) == wanted
    assert b"base_model" not in wanted["README.md"]


def test_a_base_that_the_bucket_lacks_is_the_configs_fault(s3, adapter):
    configure(adapter, base_model_name_or_path=f"{s3.url}/absent")

    assert failure(ckpttools.merge_lora, adapter).code == "no_base"


@pytest.mark.parametrize("option", ["verify", "use_peft"])
def test_transformers_runs_a_base_and_an_output_that_are_in_a_bucket(s3, adapter, tmp_path, option):
    wanted = files_of(ckpttools.merge_lora(adapter, BASE, "local", **{option: True}).output)
    result = ckpttools.merge_lora(adapter, s3.upload(BASE, "base"), f"{s3.url}/out", **{option: True})

    assert result.details["verified"]
    assert files_of(s3.download("out", tmp_path / "got")) == wanted
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "got", "local"]
