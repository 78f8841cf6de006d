"""Our own GPU kernels, and the tuner that proves each on the user's device before it runs there."""
