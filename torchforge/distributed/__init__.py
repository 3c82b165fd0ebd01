"""Configure and run the scheduler and the workers of sccache-dist, for `forge farm`."""
