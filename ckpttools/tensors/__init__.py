"""Dtypes, lazy tensors and the operations on them, and the streaming executor."""
