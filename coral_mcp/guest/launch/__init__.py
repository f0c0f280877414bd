"""The first process of every sandbox: it confines the guest, and outlives all that the guest starts.

Every sandbox pays for what is imported here, so these modules import little, and some of it late.
"""

READY = b"\x06"
"""The first byte on standard output. Without it, the sandbox itself failed and the guest never ran."""
