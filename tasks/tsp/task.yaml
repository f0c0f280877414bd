name: tsp
description: |
  Make a C program find short round trips through cities in the plane, within two seconds for each map.

  The grader builds `tsp.c` with `cc -std=c11 -O2 -o tsp tsp.c -lm`, and runs it on four hidden maps of 200 to
  2,000 cities, some spread evenly and some in clusters. The program reads n and then n lines of `x y` from its
  standard input, all whole numbers from 0 to 1,000,000. It prints the cities in the order of the trip, as the
  numbers 0 to n - 1 separated by white space.

  The score is the mean, over the maps, of the trip's Euclidean length divided by the length of the map's minimum
  spanning tree. Lower is better, and no trip can score below 1.

  Rules:
  - Every city appears exactly once, and the program exits with code 0.
  - Each map has 2 seconds of wall-clock time. Leave a margin.
  - `tsp.c` may include other files of yours, and use the C standard library and libm.
direction: minimize
setup:
  - apt-get install -y --no-install-recommends gcc libc6-dev
programs: [cc]
grader:
  use: tsp
  timeout: 60
  final: true
