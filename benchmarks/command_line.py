"""What the benchmarks that run alone share: their options, and their output as JSON or as text."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Iterator
from typing import Any


def parser_for(description: str | None, *, folder: bool = False) -> argparse.ArgumentParser:
    """With `--json`, which `python -m benchmarks` passes. With `folder`, also `--folder`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    if folder:
        parser.add_argument("--folder", help="where the files go, by default the temporary folder")
    return parser


def show(arguments: argparse.Namespace, results: Any, lines: Iterable[str]) -> None:
    print(json.dumps(results, indent=2) if arguments.json else "\n".join(lines))


def table(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Rows that have the same keys, under those keys."""
    for cells in (rows[0], *(row.values() for row in rows)):
        yield " ".join(f"{cell:>14}" for cell in cells)


def against_peer(row: dict[str, Any]) -> str:
    """Our rate, a peer's, and their ratio. The row's `target` for that may be None."""
    target = "" if row["target"] is None else f" (target {row['target']}x{', MISSED' * (row['ratio'] < row['target'])})"
    rates = f"{row['samples_per_second']:>11,}/s  {row['peer']:<28}{row['peer_samples_per_second']:>11,}/s"
    return f"{row['name']:<54}{rates}{row['ratio']:>8.2f}x{target}"
