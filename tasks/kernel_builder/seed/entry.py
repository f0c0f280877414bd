"""What the grader calls. Keep this file."""

from kernel_builder import KernelBuilder


def program(forest_height, n_nodes, batch_size, rounds):
    builder = KernelBuilder()
    builder.build_kernel(forest_height, n_nodes, batch_size, rounds)
    # Debug slots are ignored, and may hold objects that cannot be sent to the grader.
    return [each | {"debug": []} if isinstance(each, dict) and "debug" in each else each for each in builder.instrs]
