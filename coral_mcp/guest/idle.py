"""Does nothing. Starting it shows whether a back end works."""


def main() -> None:
    pass
