"""The rows of the objectives other than the supervised one."""
