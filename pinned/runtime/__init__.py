"""The cache, subprocesses, threads and the sandbox."""
