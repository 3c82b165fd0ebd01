"""The code that a build runs without forge. The package is copied into the checkout, and forge imports it too.

It requires only Python 3.9 and the standard library. Its start-up time is part of every compile and every no-op build,
so the modules on those paths avoid slow imports such as `dataclasses`, `typing`, `pathlib`, `re`, `enum` and `json`.
"""
