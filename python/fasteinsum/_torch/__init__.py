"""Everything that needs torch. It is imported when torch is, and never before."""

import torch  # noqa: F401  First, since importing it imports the modules of this package.
