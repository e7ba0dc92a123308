"""Statistics of fields, exact and in flat memory. `Stream.stats`, `tfstream stats`, `inspect` and exports all use them.

field_stats   `FieldStats`, which takes columns and gives the results. Start here
moments       the running counts, ranges and sums behind it
row_sample    a bounded random sample, for quantiles
scan          reads a stream through them
stalls        finds the values of a live stream that have stopped changing
"""

from tfstream.client.stats.field_stats import FieldStats

__all__ = ["FieldStats"]
