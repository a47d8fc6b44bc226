"""One module per command: the public function that reads, plans and writes."""
