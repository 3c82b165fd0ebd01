"""Scripts that forge runs under the target Python. They support Python 3.9, and forge never imports them."""
