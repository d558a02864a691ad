"""The shapes that rows come in. Each converter takes the fields that it uses, and gives canonical rows."""
