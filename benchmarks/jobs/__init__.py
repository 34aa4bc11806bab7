"""Each module defines `run_benchmark(inputs)`, which yields the rows of one job."""

# `sparse` is last, since its copy evicts the page cache.
JOBS = (
    *("small", "reproduce", "score", "verify", "reorder", "derives", "diff", "shards", "recipe", "corpus"),
    *("audit", "bakeoff", "publishing", "training", "cluster", "sparse"),
)
