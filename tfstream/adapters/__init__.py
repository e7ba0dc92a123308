"""tfstream in other frameworks. Importing this package imports none of them: each adapter imports its own.

- `torch` and `tensorflow` give datasets over streams and over TFRecord files. Their stream datasets hold a
  `ranges.Range`: a Reader's arguments, pinned so that every rank, worker and epoch reads the same range.
- `ray` reads and writes Ray datasets, through `ray_reading` and `ray_draws`. `arrow` converts its tables.
- `windows` says how windows appear as columns, for `tensorflow` and `ray`.
- `gymnasium` records environments through a Producer.
- `sb3` is a replay buffer for Stable-Baselines3, with the rows that `gymnasium` records.

An adapter uses no private member of a client. `WorkerReader` and `WorkerReplay` exist for what the public classes lack.
"""

__all__: list[str] = []
