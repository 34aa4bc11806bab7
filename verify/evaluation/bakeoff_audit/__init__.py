"""Audit rules for a bakeoff record, used by `audit` and by the bakeoff gate."""
