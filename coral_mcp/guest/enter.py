"""Run by path with a guest's name, this makes that guest the child of another."""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.normpath(os.path.join(__file__, "../../.."))
    importlib.import_module(f"coral_mcp.guest.{sys.argv.pop()}").main()
