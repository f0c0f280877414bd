"""The file format of streams: many problems, each with a niche, for one run. `coevolution` is what runs them.

Start at `load.load_stream`. `entries` splits a file into entries and reads their keys. `definitions` checks a problem
with a hidden answer or hidden cases, and later makes a task of it.
"""
