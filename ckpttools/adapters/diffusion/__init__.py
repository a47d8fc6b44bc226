"""LoRAs of diffusion models, as diffusers, kohya and ComfyUI save them."""
