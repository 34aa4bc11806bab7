"""The `verify` and `manifest` commands, which work on a whole release."""
