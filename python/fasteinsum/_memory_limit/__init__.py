"""Choosing and running the slices that keep a `memory_limit=`."""
