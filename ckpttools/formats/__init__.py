"""One file to lazy tensors and back: torch zip, torch legacy, safetensors."""
