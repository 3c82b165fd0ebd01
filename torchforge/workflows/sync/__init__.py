"""`forge sync`: move a branch of main and its nightly wheel to the same commit."""
