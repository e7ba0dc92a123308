"""The encodings: ways to store one value as one string of bytes.

Each is one module, named as in `Field(encoding=...)`. `images` holds what `png` and `jpeg` share, and `deflate` what
`zlib` and `shuffle` share. They keep no state, so they are thread-safe. `parallel` has the threads that decode.

To add the encoding NAME:

1. Write `NAME.py` here, with a subclass of `encoding_table.Encoding` and an instance of it called `ENCODING`.
   `zlib.py` is a short example. `jpeg.py` shows how an encoding declares its options.
2. Add "NAME" to `ENCODINGS` in `schema/encoding_table.py`, or to `IMAGES` there if it is an image file format.
"""
