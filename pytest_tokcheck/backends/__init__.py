"""One file for each library that the checks drive. Heavy imports happen only here, and only when called."""
