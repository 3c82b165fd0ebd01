"""Secondary checkouts and builds, for the commands that compare commits."""
