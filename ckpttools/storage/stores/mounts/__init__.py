"""Output on a mounted bucket, where folders cannot be renamed, files grow only at their end and locks are local."""
