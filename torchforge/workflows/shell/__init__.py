"""`forge shell`: an environment in which plain `python` imports an up-to-date build of the checkout."""
