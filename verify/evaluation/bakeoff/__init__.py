"""The bakeoff: run question suites and a context-length sweep against a server, then grade and record them."""
