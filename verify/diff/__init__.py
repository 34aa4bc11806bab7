"""`diff`: locate the differences between two files, directories or manifests, and infer their cause."""
