"""`forge bench`: compare the speed of the working tree with that of a baseline commit."""
