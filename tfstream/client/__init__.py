"""What runs in a user's process: everything that writes samples to a stream or reads them from it.

- `producer` writes. `transport` carries its messages, and a reader's requests, to a daemon or a local root.
- `reader` (each sample once), `replay` (random draws) and `stream` (by offset) read. All three go through `sources`,
  which hides whether a stream is at a daemon, in a root or in an archive.
- `episodes` finds episodes in a stream's journals. `returns` computes n-step returns from a replay's windows.
- `arguments`, `waiting` and `id_hash` are shared helpers.

Reading runs on the caller's thread. The only other thread is one that retries a source while it is down, and those that
an archive prefetches with. `producer` describes its own threads.
"""

__all__: list[str] = []
