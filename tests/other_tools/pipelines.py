"""Tiny pipelines, as diffusers builds them."""

import diffusers
import torch
import transformers

from tests.lora.runs import shake
from tests.support import assert_same_tensors

WORDS = ["<|startoftext|>", "<|endoftext|>", *"abcdef", *(f"{letter}</w>" for letter in "abcdef")]


def tokenizer():
    return transformers.CLIPTokenizer({word: index for index, word in enumerate(WORDS)}, [], model_max_length=8)


def clip(model_class=transformers.CLIPTextModel):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "projection_dim": 8, "num_attention_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return model_class(transformers.CLIPTextConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes, **ids))


def unet(**settings):
    sizes = {"block_out_channels": (4, 8, 8), "norm_num_groups": 2, "attention_head_dim": 2, "cross_attention_dim": 8}
    down = ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")
    up = ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D")
    blocks = {"down_block_types": down, "up_block_types": up, "layers_per_block": 1}
    return diffusers.UNet2DConditionModel(sample_size=64, **sizes | blocks | settings)


def _common(seed):
    torch.manual_seed(seed)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    return {"vae": vae, "text_encoder": clip(), "tokenizer": tokenizer()}


def _shaken(pipeline):
    for model in models_of(pipeline).values():
        shake(model.parameters(), 0.02)
    return pipeline


def stable_diffusion(seed=0):
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return _shaken(diffusers.StableDiffusionPipeline(**_common(seed), unet=unet(), scheduler=scheduler, **absent))


def sdxl(seed=0):
    parts = _common(seed) | {"text_encoder_2": clip(transformers.CLIPTextModelWithProjection)}
    parts["unet"] = unet(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
        cross_attention_dim=16,
    )
    scheduler = diffusers.EulerDiscreteScheduler()
    return _shaken(diffusers.StableDiffusionXLPipeline(**parts, tokenizer_2=tokenizer(), scheduler=scheduler))


def flux(seed=0):
    parts = _common(seed) | {"tokenizer_2": tokenizer(), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    t5 = transformers.T5Config(vocab_size=len(WORDS), d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    sizes = {"in_channels": 4, "attention_head_dim": 6, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 2)}
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, joint_attention_dim=8, pooled_projection_dim=8, guidance_embeds=True, **sizes
    )
    return _shaken(
        diffusers.FluxPipeline(**parts, text_encoder_2=transformers.T5EncoderModel(t5), transformer=transformer)
    )


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    return diffusers.WanTransformer3DModel(num_layers=2, image_dim=4, added_kv_proj_dim=24, **sizes)


def models_of(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def weights_of(pipeline):
    models = models_of(pipeline).items()
    return {f"{name}.{key}": tensor.clone() for name, model in models for key, tensor in model.state_dict().items()}


def load_pipeline(folder, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **{"dtype": torch.float32} | options)


def assert_loads_as(folder, want, **options):
    assert_same_tensors(weights_of(load_pipeline(folder, **options)), want)
