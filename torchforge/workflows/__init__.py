"""Commands that take several builds or runs."""
