"""What a sample is: its fields, their nesting, and the checks that a value fits.

    field, schema            one leaf's dtype, shape and encoding; the tree of all leaves. Start here
    tree, dtypes, arrays     nesting and flat keys; lossless casts; users' values as arrays
    infer, json_form         the schema that a first sample implies; a schema as JSON
    packer, rows             check samples and copy them into rows, the flat bytes that writers pass on
    compiled_packer          the fast path of `Packer.row`
    encoding_table           the names and the interface of the encodings, which are in `encodings`
    video                    the stored form of video frames, and their encoder and decoder
    batch                    what readers yield

A value is stored exactly or refused. Only a declaration allows a loss: a narrower float, or a lossy encoding.
Nothing here does I/O or starts a thread. Threads may share fields, schemas and packers.
"""

__all__: list[str] = []
