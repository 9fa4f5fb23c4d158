"""Settings, flags and sources, described once."""
