"""The hooks of the training loop."""
