"""Long checks of `ckpt run --auto`, which CI does not run."""
