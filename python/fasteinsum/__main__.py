import os
import sys

if sys.path[0] == os.getcwd():  # Python has put it there, and its modules would stand in for those we need
    sys.path[0] = os.path.dirname(os.__file__)

from ._cli import main

main()
