"""`forge bisect`: find the first commit on which a command fails."""
