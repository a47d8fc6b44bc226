"""The steps that load a whole model with transformers and PEFT."""
