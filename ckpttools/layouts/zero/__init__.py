"""DeepSpeed checkpoints."""
