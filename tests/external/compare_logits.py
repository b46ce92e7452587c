"""Compares `infer logits` with the logits that transformers gives for the fixture models.

Only the standard library is needed.
"""

import argparse
import csv
import re
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"


def nmse(actual_path: Path, expected_path: Path) -> float:
    """The normalised mean squared error. The expected file may hold only the last positions."""
    expected = array("f", expected_path.read_bytes())
    actual = array("f", actual_path.read_bytes())[-len(expected) :]
    error = sum((a - e) ** 2 for a, e in zip(actual, expected, strict=True))
    return error / sum(e * e for e in expected)


def check_fixture(infer: str, row: dict[str, str], flags: list[str]) -> bool:
    stem = FIXTURES / row["logits"]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.f32")
        files = ["-m", FIXTURES / row["model"], "--tokens", f"{stem}.tokens", "-o", out]
        if subprocess.run([infer, "logits", *files, *flags], timeout=600).returncode != 0:
            print(f"{row['name']}: infer failed")
            return False
        error = nmse(out, Path(f"{stem}.f32"))
    print(f"{row['name']}: NMSE {error:.2e}; the limit is {row['tolerance']}")
    return error < float(row["tolerance"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument("pattern", help="a regular expression for whole names in manifest.tsv")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed on to `infer logits`")
    arguments = parser.parse_args()
    manifest = csv.DictReader((FIXTURES / "manifest.tsv").read_text().splitlines(), delimiter="\t")
    rows = [row for row in manifest if re.fullmatch(arguments.pattern, row["name"])]
    if not rows:
        parser.error(f"no fixture matches {arguments.pattern}")
    results = [check_fixture(arguments.infer, row, arguments.flags) for row in rows]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
