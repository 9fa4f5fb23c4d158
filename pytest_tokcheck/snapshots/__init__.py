"""What snapshots hold, and their file format. docs/snapshots.md describes both."""
