"""Choosing the step, building the launch and supervising it."""
