"""The checks: a file or a folder for each suite."""
