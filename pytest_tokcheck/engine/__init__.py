"""Runs checks and judges their findings. It knows a check only by what the check declares, and knows no pytest."""
