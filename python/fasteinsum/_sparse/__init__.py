"""Contractions with sparse operands: the order of their steps, and the passes over their entries."""
