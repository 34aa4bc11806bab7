import tests.support.pinned_torch  # noqa: F401
