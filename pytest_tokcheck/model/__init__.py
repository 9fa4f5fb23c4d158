"""One model under test, as a few lazy parts."""
