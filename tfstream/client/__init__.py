"""What runs in a user's process: everything that writes samples to a stream or reads them from it.

- `producer` writes. `transport` carries its messages, and a reader's requests, to a daemon or a local root.
- `reader` (each sample once), `replay` (random draws) and `stream` (by offset) read. All three go through `sources`,
  which hides whether a stream is at a daemon, in a root or in an archive.
- `selection` decides which offsets count (`where`), and `sequences` widens a step to its window, for all three.
- `episodes` finds episodes in a stream's journals, and `annotations` reads and writes what is said about them.
  `returns` computes n-step returns from windows.
- `weights` sends a model's weights the other way, as an ordinary stream.
- `stats` sums up a stream's fields, and `arrow_reader` gives it as Arrow tables.
- `arguments`, `waiting` and `id_hash` are shared helpers.

Reading runs on the caller's thread, and on that of `prefetch` while the caller is away. Other threads retry a source
while it is down, and download from an archive. `producer` and `weights` describe their own threads.
"""

__all__: list[str] = []
