"""Prints one line that says which Python and which packages an environment has."""

import platform
from importlib import metadata


def main() -> None:
    packages = sorted({f"{each.metadata['Name']} {each.version}" for each in metadata.distributions()}, key=str.lower)
    print(f"Python {platform.python_version()} with {', '.join(packages) or 'only the standard library'}")


if __name__ == "__main__":
    main()
