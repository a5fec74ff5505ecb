"""Using a trained model: loading it, labelling tiles and scenes, and exporting it."""
