"""`forge debug`: start a debugger with debug information for the relevant files."""
