"""Facts about this machine. This package only inspects: it selects nothing and prints nothing."""
