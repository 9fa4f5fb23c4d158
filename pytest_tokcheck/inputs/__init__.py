"""The texts that checks try, and the one Hypothesis runner."""
