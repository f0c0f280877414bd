"""Turns a pending attempt into a recorded score.

Start at `queue`, which picks the next attempt and hands it to a `harness`. The usual harness is `two_sandboxes`, with
`candidate` as the host's side of the submitted code, and `sides` for comparing it with the seed's.
Its `outcome` goes to `record`, which decides whether to grade again, and then writes the score.
"""
