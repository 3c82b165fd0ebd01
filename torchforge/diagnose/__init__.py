"""Pre-build checks, the post-build audit and log analysis. All three report `Finding` records."""
