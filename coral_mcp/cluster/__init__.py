"""Grades on the nodes of a Ray cluster.

Start at `harness`, the server's side. Each grading is one connection from there to a `worker` in the `node` program.
The worker fetches the `files` that it lacks, and runs the same harness as a single machine does.

Ray only carries the connection: `client` starts the `driver` process, which reserves resources and relays bytes
through the `actors`. Closing the connection frees everything.
"""
