"""Findings about a file, a checkpoint or a run, the last good step, and repair."""
