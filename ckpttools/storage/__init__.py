"""Where files live: stores, one job's listing of them, reads that retry, and text."""
