"""Files: reads that retry, staged atomic output, Hub downloads."""
