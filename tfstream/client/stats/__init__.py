"""Statistics of fields. `Stream.stats`, `tfstream stats`, `inspect` and LeRobot's export all use them.

    field_stats   `FieldStats`, which takes columns and gives the results. Start here
    moments       the running counts, ranges and sums behind it
    row_sample    a bounded random sample, for quantiles
    scan          reads a stream through them
    live          follows a growing stream with them; `stalls` finds the values that have stopped changing

Memory depends on the size of a sample, and never on their number.
"""

from tfstream.client.stats.field_stats import FieldStats

__all__ = ["FieldStats"]
