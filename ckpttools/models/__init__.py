"""A model with its config, tokenizer and other side files, and the transforms on it."""
