"""Reads a recording back with Rerun."""

from collections import defaultdict

import pyarrow as pa
from rerun.chunk import RrdReader


def read_back(path):
    """By entity path and component, the value at each time. What holds for all steps has the time None."""
    reader = RrdReader(path)
    assert len(reader.recordings()) == 1
    return values_of(reader.stream())


def values_of(chunks):
    found = defaultdict(dict)
    for chunk in chunks:
        table = chunk.to_record_batch()
        times = table["step"].to_pylist() if "step" in table.schema.names else [None] * len(table)
        for field in table.schema:
            if ":" in field.name and pa.types.is_list(field.type):
                found[chunk.entity_path, field.name].update(zip(times, table[field.name].to_pylist(), strict=True))
    return {key: dict(sorted(values.items())) for key, values in found.items()}


def curve(recording, path):
    return {time: values[0] for time, values in recording[path, "Scalars:scalars"].items()}
