"""Starts a guest program as a child process inside a sandbox: `python enter.py NAME`."""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.normpath(os.path.join(__file__, "../../.."))
    importlib.import_module(f"coral_mcp.guest.{sys.argv.pop()}").main()
