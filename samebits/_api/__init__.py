"""The functions that `samebits` exports and the commands call.

Each imports its implementation when it is called, which keeps `import samebits` and `--help` fast.
"""
