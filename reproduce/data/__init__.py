"""Read, tokenize and pack documents into fixed-length sequences, with held-out text excluded from training."""
