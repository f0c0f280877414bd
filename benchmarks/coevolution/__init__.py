"""A simulation of co-evolution: the real server, and members that answer at random, by fixed odds."""
