name: circle_packing
description: |
  Place 26 circles in the unit square so that the sum of their radii is as large as possible.

  `solution.py` must define `run()`, which takes no arguments and returns `(centers, radii)`: 26 pairs
  (x, y) and 26 radii, as lists or numpy arrays. Further items of the tuple are ignored. The score is the
  sum of the radii, which the grader computes.

  Rules:
  - Every circle lies inside [0, 1] x [0, 1], and no two overlap. They may touch.
  - Every number is finite, and no radius is negative.
  - The check uses exact rational arithmetic on the floats that you return, with no tolerance. An overlap
    of 1e-17 is invalid. Optimisers leave small violations, so repair them, then subtract about 1e-12 from
    every radius.
  - `run()` has 600 seconds, numpy and scipy, and no network. It may search, or return a packing that you
    found earlier and stored in the workspace.
direction: maximize
requirements: [numpy, scipy]
references:
  AlphaEvolve (Google DeepMind): 2.6358627564137
  Best known: 2.6359830849
grader:
  use: circle_packing
  timeout: 600
  show_output: true
