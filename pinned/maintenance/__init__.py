"""Updates the pins, the locks and Nix's wheel tables."""
