"""Checkpoints: the format, reading and writing, resume state, and the folder of a run."""
