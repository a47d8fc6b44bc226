"""torchtitan builds each case and computes its logits. Its state dict is saved as its checkpoint manager saves it."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

TOKENS = torch.arange(3, 51, 3)[None]
SIZES = {"dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 50, "rope_theta": 500.0, "max_seq_len": 16}
ROUTING = {"num_experts": 4, "top_k": 2, "route_norm": True, "score_before_experts": False, "use_grouped_mm": False}


def models():
    # The packages that build trainings are skipped: they import kernels, data sets and trackers.
    import torchtitan.models

    for name in ("llama3", "qwen3", "deepseek_v3"):
        sys.modules[f"torchtitan.models.{name}"] = package = type(sys)(name)
        package.__path__ = [str(Path(torchtitan.models.__file__).with_name(name))]
    from torchtitan.models.deepseek_v3.model import args as deepseek_args
    from torchtitan.models.deepseek_v3.model.model import DeepSeekV3Model
    from torchtitan.models.llama3.model.args import TransformerModelArgs
    from torchtitan.models.llama3.model.model import Transformer
    from torchtitan.models.moe import MoEArgs
    from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
    from torchtitan.models.qwen3.model.model import Qwen3Model

    qwen = SIZES | {"n_kv_heads": 2, "head_dim": 16, "hidden_dim": 48}
    softmax = MoEArgs(**ROUTING, score_func="softmax", num_shared_experts=0)
    latent = {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
    latent |= {"inter_dim": 48, "moe_inter_dim": 12, "norm_eps": 1e-6, "moe_args": MoEArgs(**ROUTING, route_scale=2.5)}
    deepseek = deepseek_args.DeepSeekV3ModelArgs(**SIZES, **latent)
    deepseek.moe_impl = "standard"
    return {
        "llama": Transformer(TransformerModelArgs(**SIZES, n_kv_heads=2, multiple_of=16)),
        "qwen3": Qwen3Model(Qwen3ModelArgs(**qwen)),
        "qwen3_moe": Qwen3Model(Qwen3ModelArgs(**qwen, moe_enabled=True, moe_inter_dim=12, moe_args=softmax)),
        "deepseek_v3": DeepSeekV3Model(deepseek),
    }


if __name__ == "__main__":
    absent = ("components.quantization", "components.tokenizer", "config", "models.moe.kernels")
    sys.modules |= {f"torchtitan.{name}": mock.MagicMock() for name in absent}
    sys.modules["torchtitan.protocols"] = protocols = type(sys)("protocols")
    protocols.__path__ = [str(Path(importlib.util.find_spec("torchtitan").origin).with_name("protocols"))]
    sys.modules["torchtitan.protocols.train_spec"] = importlib.import_module("torchtitan.protocols.model")
    histc = torch.histc  # On a CPU it counts only floats.
    torch.histc = lambda values, **options: histc(values.float(), **options).long()
    for name, model in models().items():
        torch.manual_seed(0)
        with torch.no_grad():
            model.init_weights(torch.device("cpu"))
            biases = [b for n, b in model.named_buffers() if n.endswith("expert_bias") and name == "deepseek_v3"]
            for tensor in (*model.parameters(), *biases):
                tensor.add_(torch.randn_like(tensor) * 0.2)
            logits = model.eval()(TOKENS)
        folder = Path(sys.argv[1], name)
        dcp.save(model.state_dict() | {"train_state": {"step": 10}}, checkpoint_id=folder / "step-10", no_dist=True)
        torch.save({"logits": logits, "state": model.state_dict()}, folder / "truth.pt")
