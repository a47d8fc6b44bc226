"""`--verify`, and the adapters that go through PEFT."""

import peft
import pytest

from ckpttools import CkptError
from ckpttools.adapters import embeddings
from ckpttools.adapters.config import AdapterConfig
from tests.lora.runs import EMBEDDING_AND_HEAD, NEW_TOKENS, QV, build, edit_json, edit_tensors, fine_tune, lora
from tests.support import fingerprint


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_verify_passes_rounding_and_fails_a_wrong_scale(run, monkeypatch, dtype):
    details = run.merge(verify=True, dtype=dtype).details
    assert 0 < details["logit_difference"] < details["logit_tolerance"]
    good = fingerprint(run.output)

    monkeypatch.setattr(AdapterConfig, "scale", lambda *_: 1.0)
    with pytest.raises(CkptError, match="differ from the live adapter's"):
        run.merge(verify=True, dtype=dtype, overwrite=True)
    assert fingerprint(run.output) == good


def test_verify_notices_a_fault_in_the_added_tokens_alone(tmp_path, monkeypatch):
    run = fine_tune(tmp_path, lora(modules_to_save=EMBEDDING_AND_HEAD), build(vocab_size=2000), rows=2001)
    with_rows = embeddings.with_rows
    monkeypatch.setattr(embeddings, "with_rows", lambda tensor, rows: with_rows(with_rows(tensor, 2000), rows))
    with pytest.raises(CkptError, match="differ from the live adapter's"):
        run.merge(verify=True, dtype="bf16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_verify_accepts_the_tied_heads_copy_of_trainable_tokens(tmp_path):
    run = fine_tune(tmp_path, lora(trainable_token_indices=[40]), build(tie_word_embeddings=True), added=NEW_TOKENS)
    run.merge_and_check(verify=True)


def test_verify_runs_no_custom_code(run):
    edit_json(run.base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (run.base / "own.py").write_text("raise SystemExit('this ran')")
    with pytest.raises(CkptError, match="runs no code"):
        run.merge(verify=True)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoHaConfig(r=2, target_modules=QV, modules_to_save=EMBEDDING_AND_HEAD),
        peft.LoKrConfig(r=2, target_modules=QV),
        peft.VeraConfig(r=2, target_modules=QV),
        peft.OFTConfig(oft_block_size=4, target_modules=QV),
        peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, target_modules=QV),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_go_through_peft_with_a_line_first(tmp_path, config):
    run = fine_tune(tmp_path, config, build(tie_word_embeddings=True), added=NEW_TOKENS)
    lines = []
    merged = run.merge_and_check(announce=lambda line: lines.append((line, run.output.exists())))
    ((line, was_written),) = lines
    assert config.peft_type.value in line
    assert "kB of memory" in line
    assert not was_written
    assert merged.config.tie_word_embeddings == (not config.modules_to_save)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base", "merged"]


@pytest.mark.parametrize("kept_tied", [False, True])
def test_peft_is_kept_from_adding_an_update_to_both_tied_sides(tmp_path, kept_tied):
    run = fine_tune(tmp_path, lora(["embed_tokens"], ensure_weight_tying=kept_tied), build(tie_word_embeddings=True))
    assert run.merge_and_check(use_peft=True).config.tie_word_embeddings == kept_tied


def test_tensor_that_peft_would_ignore_is_refused(run):
    edit_tensors(run.weights, lambda tensors: tensors | {"base_model.model.extra.weight": next(iter(tensors.values()))})
    with pytest.raises(CkptError, match=r"no place .* for base_model.model.extra.weight"):
        run.merge(use_peft=True)


def test_peft_is_kept_from_adding_an_update_to_every_copy_of_a_layer(tmp_path):
    fine_tune(tmp_path, lora(layer_replication=[[0, 2], [0, 1]])).merge_and_check(use_peft=True)
