"""`forge test`: select tests and run them."""
