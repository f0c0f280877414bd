"""Prints the npm package of each agent brand, at the version that the brand names."""

from pathlib import Path

from ruamel.yaml import YAML

for file in sorted(Path("agent_configs").glob("*.yaml")):
    brand = YAML(typ="base").load(file)
    if "package" in brand:
        print(f"{brand['package']}@{brand['version']}")
