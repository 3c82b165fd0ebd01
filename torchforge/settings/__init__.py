"""The user's settings, from flags, the environment, `forge.toml`, the user's `config.toml` and the named preset."""
