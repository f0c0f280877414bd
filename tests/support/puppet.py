"""The guest of the sandbox tests: it runs the one function that it is sent.

`tests.support.sandboxes` adds it to the staged package, so that the product ships no such guest.
"""

import sys

from coral_mcp.guest import frames


def main():
    order, source = frames.read(sys.stdin.buffer)
    scope = sys.modules[__name__].__dict__
    exec(source, scope)
    frames.write(sys.stdout.buffer, {"result": scope[order["name"]](*order["arguments"])})
