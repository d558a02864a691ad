"""How well a model does on held-out rows: its loss, its replies, and whether it uses its media."""
