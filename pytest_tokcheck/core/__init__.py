"""What every layer uses: findings, errors, and safe text and files."""
