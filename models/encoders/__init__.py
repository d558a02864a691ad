"""Frozen encoders, each with the weightless reader that turns a file into its input."""
