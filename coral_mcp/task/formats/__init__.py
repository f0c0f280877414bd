"""A reader for each other system's task format."""
