"""Arrays as operands, and the patches of NumPy and pyscf."""
