"""Frozen decoders, which turn a conditioning into media."""
