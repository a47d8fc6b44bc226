"""Several adapters, and weights. PEFT with all the adapters active at once is the right answer."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ckpttools import CkptError, merge_lora
from tests.lora.runs import (
    EMBEDDING_AND_HEAD,
    NEW_TOKENS,
    VOCAB,
    build,
    fine_tune,
    load,
    lora,
    read_json,
    save_base,
)
from tests.support import ckpt

IDS = torch.arange(VOCAB - 1, 3, -1)[None]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "num_key_value_heads": 2}


def train(folder, base, *configs, **options):
    """Return the base's folder and a run for each config, or pair of a config and its own options."""
    path = save_base(base, folder / "base")
    pairs = [config if isinstance(config, tuple) else (config, {}) for config in configs]
    runs = [
        fine_tune(folder / f"run{index}", config, path, **{"load_as": type(base)} | options | own)
        for index, (config, own) in enumerate(pairs)
    ]
    return path, runs


def alone(run):
    """Return the weights of one adapter's merge, which other tests hold against PEFT."""
    run.merge()
    run.check()
    return load(run.output, type(run.live.get_base_model())).state_dict()


def live_logits(base, runs, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    names = [f"a{index}" for index in range(len(runs))]
    model = peft.PeftModel.from_pretrained(model, runs[0].adapter, names[0])
    for run, name in zip(runs[1:], names[1:], strict=True):
        model.load_adapter(run.adapter, name)
    model.base_model.set_adapter(names)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for name, weight in zip(names, weights, strict=True):
                layer.set_scale(name, weight)
    return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("configs", "weights"),
    [
        ([lora("all-linear"), lora(r=5, use_rslora=True)], [1, 1]),
        ([lora(["q_proj"]), lora(["up_proj"]), lora("all-linear")], [0.5, -1.5, 2]),
        ([lora(["lm_head", "q_proj"]), lora(["embed_tokens"]), lora(EMBEDDING_AND_HEAD)], [0.7, 0.4, 1]),
        ([lora(["lm_head"]), lora()], [1, 0.5]),
        ([lora("all-linear")], [0.25]),
        ([lora(), lora(["lm_head"])], [1, 0]),
    ],
)
def test_the_sum_is_what_peft_computes_with_all_active(tmp_path, configs, weights, is_tied):
    base, runs = train(tmp_path, build(tie_word_embeddings=is_tied), *configs)

    result = merge_lora([run.adapter for run in runs], base, tmp_path / "out", weight=weights)

    assert not result.warnings
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, live_logits(base, runs, weights), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("base", "configs"),
    [
        (build, [lora(use_dora=True), lora()]),
        (build, [lora(init_lora_weights="pissa"), lora(init_lora_weights="olora")]),
        (build, [peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), lora()]),
        (lambda: build(attention_bias=True), [lora(lora_bias=True), lora(lora_bias=True)]),
        (lambda: build("Qwen3MoeForCausalLM", **EXPERTS), [lora("all-linear"), lora("all-linear")]),
    ],
)
def test_any_kind_of_update_is_weighted_against_the_base(tmp_path, base, configs):
    path, runs = train(tmp_path, base(), *configs)
    before, first, second = load(path).state_dict(), *map(alone, runs)

    merge_lora([run.adapter for run in runs], path, tmp_path / "out", weight=[0.5, 2])

    for name, tensor in load(tmp_path / "out").state_dict().items():
        wanted = before[name] + 0.5 * (first[name] - before[name]) + 2 * (second[name] - before[name])
        torch.testing.assert_close(tensor, wanted, atol=1e-5, rtol=0)


def test_the_sum_is_rounded_once(tmp_path):
    base, runs = train(tmp_path, build().bfloat16(), lora(), lora())
    adapters = [run.adapter for run in runs]

    merge_lora(adapters, base, tmp_path / "exact", dtype="fp32")
    merge_lora(adapters, base, tmp_path / "out")

    exact, rounded = (load_file(tmp_path / name / "model.safetensors") for name in ("exact", "out"))
    assert all(torch.equal(exact[name].bfloat16(), rounded[name]) for name in exact)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_tied", [False, True])
def test_one_adapter_may_add_tokens(tmp_path, order, is_tied):
    with_tokens = lora(modules_to_save=EMBEDDING_AND_HEAD), {"added": NEW_TOKENS}
    base, runs = train(tmp_path, build(tie_word_embeddings=is_tied), with_tokens, lora(["lm_head", "k_proj"]))
    before, first, second = load(base).state_dict(), *map(alone, runs)

    result = merge_lora([run.adapter for run in runs][::order], base, tmp_path / "out", weight=[0.5, 0.5])

    merged, head = load(tmp_path / "out").state_dict(), "lm_head.weight"
    assert torch.equal(merged["model.embed_tokens.weight"], first["model.embed_tokens.weight"])
    assert torch.equal(merged[head][VOCAB:], first[head][VOCAB:])
    torch.testing.assert_close(merged[head][:VOCAB], first[head][:VOCAB] + 0.5 * (second[head] - before[head]))
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == VOCAB + len(NEW_TOKENS)
    assert any("counts in full" in note for note in result.notes)


def test_a_classifier_takes_another_adapters_layers(tmp_path):
    classifier = lora(task_type="SEQ_CLS"), {"load_as": transformers.LlamaForSequenceClassification, "num_labels": 3}
    base, runs = train(tmp_path, build(), classifier, lora(["k_proj"]), lora(["lm_head"]))
    first, second = map(alone, runs[:2])

    merge_lora([run.adapter for run in runs[:2]], base, tmp_path / "out")

    merged = load(tmp_path / "out", transformers.AutoModelForSequenceClassification).state_dict()
    assert all(torch.equal(tensor, (second if "k_proj" in name else first)[name]) for name, tensor in merged.items())
    with pytest.raises(CkptError, match=r"changes lm_head\.weight, which the other's model lacks"):
        merge_lora([runs[0].adapter, runs[2].adapter], base, tmp_path / "other")


@pytest.mark.parametrize(
    ("configs", "words"),
    [
        ([lora(modules_to_save=["lm_head"])] * 2, "each has a lm_head.weight of its own"),
        ([lora(modules_to_save=["norm"])] * 2, "norm.weight of its own"),
        ([(lora(), {"added": ["<a>"]}), (lora(), {"added": ["<b>"]})], "two vocabularies"),
        ([lora(layer_replication=[(0, 2), (1, 2)]), lora()], "layer_replication"),
        ([peft.LoHaConfig(r=2, target_modules=["q_proj"]), lora()], "only PEFT can merge"),
    ],
)
def test_what_cannot_be_summed_is_said(tmp_path, configs, words):
    base, runs = train(tmp_path, build(), *configs)

    with pytest.raises(CkptError, match=words) as caught:
        merge_lora([run.adapter for run in runs], base, tmp_path / "out")

    assert caught.value.code == "unsummable"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", [{"weight": [1]}, {"weight": [1, float("nan")]}, {"verify": True}, {"adapter_name": ["a", "b", "c"]}]
)
def test_options_that_do_not_fit_two_adapters(run, options):
    with pytest.raises(CkptError) as caught:
        merge_lora([run.adapter, run.adapter], run.base, run.output, **options)

    assert caught.value.code == "usage"


def test_the_command_takes_each_adapter_and_accounts_for_their_files(tmp_path):
    base, runs = train(tmp_path, build(), lora(), lora())
    for run in runs:
        (run.adapter / "chat_template.jinja").write_text(run.adapter.parent.name)
    (runs[0].adapter / "NOTICE").write_text("kept")

    flags = [
        word
        for run, weight in zip(runs, (1, 0.5), strict=True)
        for word in ("--adapter", run.adapter, "--weight", weight)
    ]
    report = json.loads(ckpt("merge-lora", *flags, "--json").stdout)

    output = tmp_path / "run0" / "merged-adapter+adapter"
    torch.testing.assert_close(load(output)(IDS).logits, live_logits(base, runs, [1, 0.5]), atol=2e-4, rtol=0)
    assert report["weights"] == [1, 0.5]
    assert (output / "NOTICE").read_text() == "kept"
    assert (output / "chat_template.jinja").read_text() == "run1"
    assert str(runs[0].adapter / "chat_template.jinja") in report["warnings"][0]
    assert read_json(output / "config.json")["vocab_size"] == VOCAB
