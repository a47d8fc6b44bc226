"""GPT-NeoX, Megatron-DeepSpeed and early Megatron. None installs, so transformers' models are cut as they cut."""

import argparse
import json

import pytest
import torch

import ckpttools
from tests.lora.runs import build
from tests.support import rewrite
from tests.trainers.making import TOKENS, assert_computes, errors_of

RANKS, HEADS, WIDTH, VOCAB = 2, 4, 32, 64
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
NEOX = {"num-layers": 2, "hidden-size": WIDTH, "num-attention-heads": HEADS, "max-position-embeddings": 16}
NEOX |= {"pos-emb": "rotary", "no-weight-tying": True}


def rows(tensor, rank):
    return tensor.chunk(RANKS)[rank].clone()


def columns(tensor, rank):
    return tensor.chunk(RANKS, 1)[rank].clone()


def save_pipeline(folder, layers_of, args, **more):
    """Write the layer files and the model files of each rank, without the optimizer's."""
    (tag := folder / "global_step10").mkdir(parents=True)
    (folder / "latest").write_text(tag.name)
    for rank in range(RANKS):
        for place, tensors in layers_of(rank).items():
            torch.save(tensors, tag / f"layer_{place:02d}-model_{rank:02d}-model_states.pt")
        top = {"module": None, "args": args, "mp_world_size": RANKS, "dp_world_size": 1, "global_steps": 10}
        torch.save(top | more, tag / f"mp_rank_{rank:02d}_model_states.pt")
    return tag


def save_neox(folder, layers_of, settings):
    args = {"num_attention_heads": HEADS, "model_parallel_size": RANKS, "make_vocab_size_divisible_by": 16}
    tag = save_pipeline(folder, layers_of, args)
    if settings:
        (tag / "configs").mkdir()
        text = json.dumps(NEOX | settings, indent=2).replace("{", "{  # YAML, with comments", 1)
        (tag / "configs/model.yml").write_text(text)
    return tag


def pythia(folder, *, is_parallel, has_settings=True):
    model = build("GPTNeoXForCausalLM", sizes=SIZES, intermediate_size=48, use_parallel_residual=is_parallel)
    body = model.gpt_neox

    def block(layer, rank):
        def cut(name, tensor):
            if "query_key_value" in name or "h_to_4h" in name:
                return rows(tensor, rank)
            if "dense" in name:
                return columns(tensor, rank) if tensor.ndim == 2 else tensor / (RANKS if is_parallel else 1)
            return tensor

        return {name: cut(name, tensor) for name, tensor in layer.state_dict().items()}

    def layers_of(rank):
        return {
            0: {"word_embeddings.weight": rows(body.embed_in.weight.data, rank)},
            **{2 + index: block(layer, rank) for index, layer in enumerate(body.layers)},
            5: {f"norm.{name}": tensor for name, tensor in body.final_layer_norm.state_dict().items()},
            6: {"final_linear.weight": rows(model.get_output_embeddings().weight.data, rank)},
        }

    save_neox(folder, layers_of, {"rotary-pct": 0.25, "gpt-j-residual": is_parallel} if has_settings else None)
    return model


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("is_parallel", [True, False])
def test_neoxs_biases_add_up_under_a_parallel_residual(tmp_path, is_parallel, has_settings):
    model = pythia(tmp_path / "run", is_parallel=is_parallel, has_settings=has_settings)
    model.config.save_pretrained(tmp_path / "base")

    ckpttools.convert(tmp_path / "run", tmp_path / "out", config_from=None if has_settings else tmp_path / "base")

    assert_computes(tmp_path / "out", model(TOKENS).logits)


@pytest.mark.parametrize("lost", ["layer_03-model_0*", "layer_06-model_01*", "layer_06-model_0*", "layer_00-model_0*"])
def test_a_lost_layer_file_is_found(tmp_path, lost):
    pythia(tmp_path, is_parallel=True)
    assert ckpttools.doctor(tmp_path).healthy
    for path in tmp_path.glob(f"*/{lost}"):
        path.unlink()

    assert [error.code for error in errors_of(ckpttools.doctor(tmp_path))] == ["missing_rank"]


@pytest.mark.parametrize("name", ["layer_00-model_01-model_states.pt", "mp_rank_00_model_states.pt"])
def test_one_ranks_file_is_no_model(tmp_path, name):
    pythia(tmp_path / "run", is_parallel=True).config.save_pretrained(tmp_path / "base")
    file = tmp_path / "run/global_step10" / name
    rewrite(file, lambda top: top.update(rng=torch.ones(WIDTH)))

    with pytest.raises(ckpttools.CkptError):
        ckpttools.convert(file, tmp_path / "out", config_from=tmp_path / "base")


def test_neoxs_heads_are_held_against_the_config_without_its_settings(tmp_path):
    config = pythia(tmp_path / "run", is_parallel=True, has_settings=False).config
    config.num_attention_heads = 2
    config.save_pretrained(tmp_path / "base")

    with pytest.raises(ckpttools.MismatchError, match="num_attention_heads is 4"):
        ckpttools.convert(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "base")


def test_neox_without_a_pipeline(tmp_path):
    model = pythia(tmp_path / "run", is_parallel=True)
    tag = tmp_path / "run/global_step10"
    for rank in range(RANKS):
        module = {}
        for path in sorted(tag.glob(f"layer_*-model_0{rank}-*")):
            module |= {f"sequential.{int(path.name[6:8])}.{name}": t for name, t in torch.load(path).items()}
            path.unlink()
        rewrite(tag / f"mp_rank_0{rank}_model_states.pt", lambda top, module=module: top.update(module=module))

    ckpttools.convert(tmp_path / "run", tmp_path / "out")

    assert_computes(tmp_path / "out", model(TOKENS).logits)


def llama_block(layer, rank, *, runs, is_up_first, attention, norm, mlp=("dense_h_to_4h", "dense_4h_to_h")):
    parts = [rows(getattr(layer.self_attn, f"{part}_proj").weight.data, rank) for part in "qkv"]
    halves = [rows(linear.weight.data, rank) for linear in (layer.mlp.gate_proj, layer.mlp.up_proj)]
    return {
        f"input_layernorm.{norm}": layer.input_layernorm.weight.data,
        f"{attention}.query_key_value.weight": torch.cat([p.view(runs, -1, WIDTH) for p in parts], 1).view(-1, WIDTH),
        f"{attention}.dense.weight": columns(layer.self_attn.o_proj.weight.data, rank),
        f"post_attention_layernorm.{norm}": layer.post_attention_layernorm.weight.data,
        f"mlp.{mlp[0]}.weight": torch.cat(halves[::-1] if is_up_first else halves),
        f"mlp.{mlp[1]}.weight": columns(layer.mlp.down_proj.weight.data, rank),
    }


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize(
    ("groups", "runs", "has_later_names", "option"),
    [(HEADS, HEADS, True, None), (2, RANKS, True, None), (2, HEADS, False, None), (2, HEADS, True, "grouped")],
    ids=["all-heads", "by-rank", "by-head", "by-head-as-told"],
)
def test_neoxs_llama(tmp_path, groups, runs, has_later_names, option, has_settings):
    model = build(sizes=SIZES, intermediate_size=48, num_key_value_heads=groups)
    model.config.save_pretrained(tmp_path / "base")
    form = {"runs": runs // RANKS, "is_up_first": True, "attention": "attention", "norm": "scale"}
    form |= {"mlp": ("linear1", "linear2")} if has_later_names else {}

    def layers_of(rank):
        return {
            0: {"word_embeddings.weight": rows(model.model.embed_tokens.weight.data, rank)},
            **{2 + index: llama_block(layer, rank, **form) for index, layer in enumerate(model.model.layers)},
            5: {"norm.scale": model.model.norm.weight.data},
            6: {"final_linear.weight": rows(model.lm_head.weight.data, rank)},
        }

    settings = {"norm": "rmsnorm", "rms_norm_epsilon": 1e-6, "activation": "swiglu", "num_kv_heads": groups}
    save_neox(tmp_path / "run", layers_of, settings if has_settings else None)

    base = None if has_settings else tmp_path / "base"
    result = ckpttools.convert(tmp_path / "run", tmp_path / "out", config_from=base, qkv_order=option)

    assert_computes(tmp_path / "out", model(TOKENS).logits)
    assert any("--qkv-order" in warning for warning in result.warnings) is (runs == RANKS)


@pytest.mark.parametrize(
    ("is_grouped", "later_arguments", "option"),
    [(True, {}, None), (False, {"ds_sequence_parallel_fpdt": False}, None), (False, {}, "by-rank")],
)
def test_megatron_deepspeeds_two_orders(tmp_path, is_grouped, later_arguments, option):
    model = build(sizes=SIZES, intermediate_size=48)
    form = {"is_up_first": False, "attention": "self_attention", "norm": "weight"}
    form["runs"] = HEADS // RANKS if is_grouped else 1

    def layers_of(rank):
        return {
            1: {"word_embeddings.weight": rows(model.model.embed_tokens.weight.data, rank)},
            **{2 + index: llama_block(layer, rank, **form) for index, layer in enumerate(model.model.layers)},
            4: {"weight": model.model.norm.weight.data},
            5: {"lm_head.weight": rows(model.lm_head.weight.data, rank)},
        }

    args = argparse.Namespace(num_layers=2, hidden_size=WIDTH, num_attention_heads=HEADS, num_key_value_heads=HEADS)
    vars(args).update(swiglu=True, normalization="rmsnorm", layernorm_epsilon=1e-6, tensor_model_parallel_size=RANKS)
    vars(args).update(use_rotary_position_embeddings=True, untie_embeddings_and_output_weights=True, seq_length=16)
    vars(args).update(later_arguments, no_pipeline_parallel=False)
    recorded = {"original_vocab_size": 50}
    save_pipeline(tmp_path / "run", layers_of, args, checkpoint_version=3.0, universal_checkpoint_info=recorded)

    result = ckpttools.convert(tmp_path / "run", tmp_path / "out", qkv_order=option)

    assert assert_computes(tmp_path / "out", model(TOKENS).logits).config.vocab_size == 50
    assert ["--qkv-order" in warning for warning in result.warnings] == [True] * (option is None)


def gpt2_slice(model, rank, version):
    body = model.transformer
    state = {
        "word_embeddings.weight": rows(body.wte.weight.data, rank),
        "position_embeddings.weight": body.wpe.weight.data,
    }
    state |= {f"transformer.final_layernorm.{name}": tensor for name, tensor in body.ln_f.state_dict().items()}
    names = {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm", "attn.c_attn": "attention.query_key_value"}
    names |= {"attn.c_proj": "attention.dense", "mlp.c_fc": "mlp.dense_h_to_4h", "mlp.c_proj": "mlp.dense_4h_to_h"}
    for index, layer in enumerate(body.h):
        for name, saved in layer.state_dict().items():
            module, _, kind = name.rpartition(".")
            tensor = saved.t()
            if module == "attn.c_attn":
                own = tensor.reshape(3, HEADS, WIDTH // HEADS, -1).chunk(RANKS, 1)[rank]
                order = {None: (0, 1, 2, 3), 1.0: (1, 2, 0, 3), 2.0: (1, 0, 2, 3)}[version]
                tensor = own.permute(order).reshape(-1, *tensor.shape[1:])
            elif module == "mlp.c_fc":
                tensor = rows(tensor, rank)
            elif tensor.ndim == 2:
                tensor = columns(tensor, rank)
            state[f"transformer.layers.{index}.{names[module]}.{kind}"] = tensor.contiguous()
    return state


@pytest.mark.parametrize("version", [None, 1.0, 2.0])
@pytest.mark.parametrize("through_deepspeed", [False, True])
def test_early_megatrons_three_orders(tmp_path, version, through_deepspeed):
    model = build("GPT2LMHeadModel", sizes=SIZES)
    model.config.save_pretrained(tmp_path / "base")
    for rank in range(RANKS):
        top = {"iteration": 10} | ({"checkpoint_version": version} if version else {})
        name = (
            f"10/mp_rank_0{rank}_model_states.pt"
            if through_deepspeed
            else f"iter_0000010/mp_rank_0{rank}/model_optim_rng.pt"
        )
        (path := tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(top | {"module" if through_deepspeed else "model": gpt2_slice(model, rank, version)}, path)

    ckpttools.convert(tmp_path / "run", tmp_path / "out", config_from=tmp_path / "base")

    assert_computes(tmp_path / "out", model(TOKENS).logits)
    path.unlink()
    assert [error.code for error in errors_of(ckpttools.doctor(tmp_path / "run"))] == ["missing_rank"]
