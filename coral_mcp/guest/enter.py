"""`python enter.py [ARGUMENT...] NAME` runs the `main()` of a guest module.

It is run by path, since the staged copy of the package is not installed.
"""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.normpath(os.path.join(__file__, "../../.."))
    importlib.import_module(f"coral_mcp.guest.{sys.argv.pop()}").main()
