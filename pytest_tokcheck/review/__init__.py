"""What the command does besides checking: compare two models, and repair one."""
