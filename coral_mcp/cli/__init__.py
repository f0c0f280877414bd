"""The front for people: parse, call one function, print."""
