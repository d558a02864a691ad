"""The agent: engine set-up, the training step, logging, the census and checkpoints."""
