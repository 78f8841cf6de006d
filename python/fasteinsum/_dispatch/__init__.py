"""The one dispatcher, for tensors and arrays."""
