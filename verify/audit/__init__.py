"""`audit`: check a record's internal consistency without reading any other file."""
