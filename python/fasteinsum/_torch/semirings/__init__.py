"""Contractions in log space, max-plus and min-plus."""
