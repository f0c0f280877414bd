"""The first process of every sandbox: it confines the guest, and outlives all that the guest starts.

Start at `start`. It forks: the parent becomes the `supervisor`, and the child confines itself and runs the guest.
"""

READY = b"\x06"
"""The first byte on standard output. Without it, the sandbox itself failed and the guest never ran."""
