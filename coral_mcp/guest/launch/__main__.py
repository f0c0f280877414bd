"""Run by path, since the staged copy of the package is installed nowhere."""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.normpath(os.path.join(__file__, "../../../.."))
    from coral_mcp.guest.launch.start import main

    main()
