"""The texts that checks try, fixed and random."""
