"""Recipes: the schema, local inputs, and the `init` and `pin` commands that write them."""
