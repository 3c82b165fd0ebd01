"""One module for each stage of a build: analyze, generate, compile and link. `pipeline` connects them."""
