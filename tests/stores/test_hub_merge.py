"""Merging with the Hub: named adapters, revisions, the check on a remote output, and the model card."""

import json

import pytest
import yaml

import ckpttools
from tests.stores.hub_server import files_of
from tests.stores.test_hub_source import BASE, failure
from tests.support import SAMPLES

BASE_CARD = b"---\nlicense: mit\nmodel-index: []\n---\n# The best base\n"
PEFT_CARD = "---\nbase_model: /home/me/base\nlibrary_name: peft\n---\n# Model Card for Model ID\n"
NAMED = '---\nbase_model: "team/base"\n'


@pytest.fixture
def adapter(hub, tmp_path):
    """An adapter whose config names `team/base`, which is on the Hub with a card."""
    hub.put("team/base", files_of(BASE) | {"README.md": BASE_CARD})
    folder = tmp_path / "runs/one/adapter"
    ckpttools.zero_to_fp32(SAMPLES / "lora-added-tokens/checkpoint-100", folder, as_adapter=True)
    configure(folder, base_model_name_or_path="team/base")
    return folder


def configure(adapter, **fields):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def card_of(result):
    return (result.output / "README.md").read_bytes().decode()


def test_a_named_adapter_is_found_in_its_folder_beside_the_default_one(hub, adapter):
    files = files_of(adapter)
    hub.put("me/tuned", {f"chat/{name}": data for name, data in files.items()} | dict.fromkeys(files, b"{}"))
    result = ckpttools.merge_lora("hf://me/tuned", adapter_name="chat")

    assert str(result.output) == "merged-tuned"
    assert files_of(result.output) == files_of(ckpttools.merge_lora(adapter).output)


def test_the_users_revision_wins_over_the_configs(hub, adapter):
    for revision in ("v1", "v2"):
        hub.put("team/base", files_of(BASE) | {"release.txt": revision.encode()}, revision)
    configure(adapter, revision="v1")

    assert files_of(ckpttools.merge_lora(adapter, None, "a").output)["release.txt"] == b"v1"
    result = ckpttools.merge_lora(adapter, None, "hf://me/new", revision="v2")
    assert hub.files("me/new")["release.txt"] == b"v2"
    assert "'v2' is used" in " ".join(result.warnings)


@pytest.mark.parametrize("name", ["ftp://me:secret@host/base", "s3://me:secret@bucket/base"])
def test_a_base_at_an_address_of_no_use_is_the_configs_fault(adapter, name):
    configure(adapter, base_model_name_or_path=name)
    error = failure(ckpttools.merge_lora, adapter)

    assert (error.code, error.path.name) == ("no_base", "adapter_config.json")
    assert "secret" not in str(error)


def test_peft_merges_and_verifies_into_a_repository(hub, adapter):
    wanted = files_of(ckpttools.merge_lora(adapter, None, "local", use_peft=True).output)
    hub.put("me/new", {"config.json": wanted["config.json"]})
    result = ckpttools.merge_lora(adapter, None, "hf://me/new", use_peft=True)

    assert result.details["verified"]
    assert hub.files("me/new") == wanted


def test_the_card_names_the_base_and_its_licence_and_nothing_else_of_theirs(adapter):
    (adapter / "README.md").write_text(PEFT_CARD)
    result = ckpttools.merge_lora(adapter)
    _, front, body = card_of(result).split("---\n")

    assert yaml.safe_load(front) == {"base_model": "team/base", "license": "mit"}
    assert "best base" not in body
    assert "Model ID" not in body
    assert not any("README" in note for note in result.notes if note.startswith("Copied"))
    assert "README.md" not in ckpttools.merge_lora(adapter, None, "bare", exclude_files=["*.md"]).files


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("team/base", "team/base"),
        ("/cache/models--team--base/snapshots/abc", "team/base"),
        ("/home/me/base", None),
        ("s3://bucket/base", None),
        ("outputs/sft", None),
        ("one/sft", None),
        ("lora-added-tokens/base", None),
        ("base", None),
    ],
)
def test_a_local_base_is_named_only_by_a_hub_id(adapter, name, named):
    configure(adapter, base_model_name_or_path=name)
    card = card_of(ckpttools.merge_lora(adapter, BASE))

    assert card.startswith(NAMED) if named else ("base_model" not in card and "/" not in card)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Mine {{ x }} {}\n", NAMED + "---\n\nMine {{ x }} {}\n"),
        ("---\n# why\nlicense: no\n---\nMine", NAMED + "# why\nlicense: no\n---\nMine"),
        ("---\r\ntags: [é]\r\n---\r\n", NAMED.replace("\n", "\r\n") + "tags: [é]\r\n---\r\n"),
        ("---\nbase_model: [Team/Base]\n---\n", None),
        ("---\nbase_model: other/base\n---\n", None),
        ("---\n{tags: [a]}\n---\n", None),
        ("---\n: [\n---\n", None),
    ],
)
def test_the_card_in_the_output_keeps_its_text(adapter, tmp_path, before, after):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_bytes(before.encode())
    (adapter / "README.md").write_text("The adapter's notes.")
    result = ckpttools.merge_lora(adapter, BASE, "out")

    assert card_of(result) == (after or before)
    assert files_of(result.output).get("README.md.bak") == (after and before.encode())
    assert any("does not name" in line for line in result.warnings) == (not after and "Team" not in before)


def test_the_adapters_own_card_is_carried_without_its_local_path(adapter):
    (adapter / "README.md").write_text("---\nbase_model:\n- /home/me/base\ntags: [chat]\n---\nMine\n")

    assert card_of(ckpttools.merge_lora(adapter, BASE, "a")) == NAMED + "tags: [chat]\n---\nMine\n"
    configure(adapter, base_model_name_or_path="/home/me/base")
    assert card_of(ckpttools.merge_lora(adapter, BASE, "b")) == "---\ntags: [chat]\n---\nMine\n"


def test_a_card_that_ckpt_wrote_follows_the_next_merge(hub, adapter):
    hub.put("team/other", files_of(BASE))
    ckpttools.merge_lora(adapter, None, "out")

    assert "README.md.bak" not in ckpttools.merge_lora(adapter, None, "out", overwrite=True).files
    assert "team/base" not in card_of(ckpttools.merge_lora(adapter, "team/other", "out", overwrite=True))
