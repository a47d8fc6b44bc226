"""Adapters that other programs than PEFT wrote. Each format is one file, which restates it in PEFT's terms."""
