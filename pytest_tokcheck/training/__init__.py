"""The audit of fine-tuning rows: read them, tell their form, and judge them in one pass."""
