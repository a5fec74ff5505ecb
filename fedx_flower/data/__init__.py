"""Data sets: their images, splits and shares among clients."""
