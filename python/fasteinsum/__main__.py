import os
import sys

# Python has put the working folder first, and its modules would stand in for those that we need.
if not getattr(sys.flags, "safe_path", sys.flags.isolated):
    sys.path[0] = os.path.dirname(os.__file__)

from ._cli import main

main()
