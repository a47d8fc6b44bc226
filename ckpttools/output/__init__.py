"""Checking the destination, writing files and committing them."""
