"""What transformers knows of each model family, as data. tools/generate_families.py writes the table."""
