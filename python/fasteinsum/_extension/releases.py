"""The releases of torch that have been tested. setup.py reads this file too."""

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
