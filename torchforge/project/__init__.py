"""A checkout with its active preset. Commands call a `Project`, which delegates to a back end."""
