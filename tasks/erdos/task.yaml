name: erdos
description: |
  Lower the upper bound in Erdős's minimum overlap problem, by finding a step function that overlaps every
  shift of its complement as little as possible.

  The function has n equal steps on [0, 2], with heights h[0] to h[n-1]. Its overlap at the integer shift k is

      (2 / n) * sum over i of h[i] * (1 - h[i + k])

  leaving out terms whose i + k is out of range. The score is the largest overlap over all k, positive and
  negative. In numpy that is `np.correlate(h, 1 - h, "full").max() * 2 / n`. Lower is better, and no function
  can score below 0.379005.

  `solution.py` must define `run()`, which takes no arguments and returns h, as a list or a numpy array, or
  a tuple that starts with h. Further items are ignored: the grader computes the score, in exact arithmetic.

  Rules:
  - You choose n, up to 100,000.
  - Every height is between 0 and 1, with no tolerance.
  - The integral is 1, so sum(h) = n / 2. An error of up to 1e-6 in the integral is accepted and added to the
    score, so normalise to full float precision.
  - `run()` has 600 seconds, numpy and scipy, and no network. It may search, or return heights that you found
    earlier and stored in the workspace.
direction: minimize
requirements: [numpy, scipy]
references:
  OpenEvolve: 0.38111
  AlphaEvolve (Google DeepMind): 0.38092303510845
  CORAL: 0.38089
  CORAL with web search: 0.3808703
  Best known: 0.3808586
grader:
  use: erdos
  timeout: 600
  show_output: true
