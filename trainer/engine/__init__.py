"""What runs on devices: the data loader, the training step and inference."""
