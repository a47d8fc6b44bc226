"""Many files to one model, and back."""
