"""The build side of samebits: recipes, steps, the build engine and releases."""
