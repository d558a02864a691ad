"""The model protocol, and the composed model with its parts."""
