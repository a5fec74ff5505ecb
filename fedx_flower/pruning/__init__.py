"""What stays: units and their couplings, masks and slimming."""
