"""A small CNN from scratch with SGD."""
