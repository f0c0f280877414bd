"""Stands in for a CLI where a test needs exact exits. It prints Claude Code's events and runs `turn-N.sh`, or else
`turn.sh`, from its workspace. Arguments: the conversation to resume or `new`, and the prompt."""

import json
import os
import sys
from pathlib import Path

conversation, prompt = sys.argv[1:]
with open("launches.jsonl", "a") as launches:
    print(json.dumps({"conversation": conversation, "prompt": prompt}), file=launches)
number = len(Path("launches.jsonl").read_text().splitlines())
if conversation == "new":
    conversation = f"talk-{number}"
    Path.home().joinpath(conversation).touch()
elif not Path.home().joinpath(conversation).exists():
    sys.exit("No such conversation")
print(json.dumps({"type": "system", "subtype": "init", "session_id": conversation}), flush=True)
script = Path(f"turn-{number}.sh")
os.execvp("sh", ["sh", script if script.exists() else "turn.sh"])
