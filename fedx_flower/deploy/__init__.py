"""A federation of real machines, on Flower's SuperLink and SuperNodes. See docs/deployment.md."""
