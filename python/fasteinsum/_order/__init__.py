"""The order in which three or more operands are contracted."""
