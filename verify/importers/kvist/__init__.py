"""The Kvist manifest format, and its conversion to a samebits manifest."""
