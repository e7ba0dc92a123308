"""Columns as Arrow arrays, and back. Ray, Parquet, LeRobot and `to_arrow` all use this one conversion.

    to_arrow     a field's Arrow type, and its columns as arrays of that type
    from_arrow   the field that an Arrow type implies, and its arrays as columns

Importing this package needs pyarrow, so others import it where they use it.
"""

from tfstream.errors import RefusedError

try:
    import pyarrow  # noqa: F401
except ImportError:
    raise RefusedError(
        "Arrow, Parquet and CSV need the pyarrow package: pip install 'tfstream[arrow]', "
        "or for LeRobot's datasets 'tfstream[lerobot]'"
    ) from None
