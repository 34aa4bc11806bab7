"""Downloads files by sha256. No other part of a rebuild uses the network."""
