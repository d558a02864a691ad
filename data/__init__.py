"""Rows and media files in, samples out."""
