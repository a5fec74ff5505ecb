"""A pretrained ResNet-18 with Adam."""
