"""The strategy and the client mod, which join relevance, pruning and the wire to Flower."""
