"""Speed and memory beside the peers. Run a benchmark from the checkout with `python -m benchmarks.NAME`."""
