"""Splits the OpenVaccine data when a run is created: training rows for all, and two sets for the grader alone."""

import hashlib
import json
import math
import zipfile
from pathlib import Path
from typing import Any

LABELS = "Kaggle_RYOS_testset.json.zip"
FILTERED = "nullrecurrent_cleaned_12Aug2021.json.zip"
INPUTS = ("id", "sequence", "structure", "predicted_loop_type", "seq_length", "seq_scored")
TARGETS = ("reactivity", "deg_Mg_pH10", "deg_Mg_50C")
UNSCORED = ("deg_pH10", "deg_50C")


def prepare(files: dict[str, Path], grader: Path, data: Path) -> None:
    # The labels carry no mark of quality. The short sequences were filtered before they were published,
    # and the second file lists the long ones that pass. Its predictions are not used.
    passed = {row["id"] for row in read_rows(files[FILTERED], ("id",))}
    rows = read_rows(files[LABELS], INPUTS + TARGETS + UNSCORED)
    rows = [_trimmed(row) for row in rows if row["seq_length"] == 107 or row["id"] in passed]
    (data / "train").mkdir(parents=True)
    for split, folder in (("train", data / "train"), ("test", grader), ("final", grader)):
        lines = [json.dumps(row) + "\n" for row in rows if split_of(row["sequence"]) == split]
        if not lines:
            raise ValueError(f"{files[LABELS]} has too few sequences to fill the {split} split")
        (folder / f"{split}.jsonl").write_text("".join(lines))


def split_of(sequence: str) -> str:
    """By content, so that the split is the same everywhere and equal sequences stay together."""
    percentile = int.from_bytes(hashlib.sha256(sequence.encode()).digest()) % 100
    return "train" if percentile < 70 else "test" if percentile < 85 else "final"


def read_rows(file: Path, fields: tuple[str, ...]) -> list[dict[str, Any]]:
    try:
        with zipfile.ZipFile(file) as archive:
            columns = json.loads(archive.read(archive.namelist()[0]))
        return [{field: columns[field][number] for field in fields} for number in columns["id"]]
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is no zip of JSON with the columns {', '.join(fields)} ({error!r})") from None


def _trimmed(row: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls that pad each label to the sequence's length."""
    scored = row["seq_scored"]
    for target in TARGETS + UNSCORED:
        values = row[target][:scored] if isinstance(row[target], list) and isinstance(scored, int) else []
        if len(values) != scored or not all(isinstance(each, int | float) and math.isfinite(each) for each in values):
            raise ValueError(f"sequence {row['id']!r} does not have {scored!r} finite values of {target}")
        row[target] = values
    return row
