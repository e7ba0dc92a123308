"""The bytes of TFRecord files, wherever they are stored.

    storage         `storage_of(path)` picks the local disk or `object_storage`. Start here
    compression     GZIP and ZLIB, detected from a file's content
    scan            a file from start to end, as blocks of whole records
    other_formats   names the format of a file that turns out not to be TFRecord
    salvage         the whole records of a damaged file, for `tfstream repair`
    replacing       atomic replacement of the files that a user names, with rollback

Everything runs on the caller's thread, except that `object_storage` downloads on those of `tfstream.objects`.
"""
