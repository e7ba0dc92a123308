"""Parquet and CSV files as an input. A first pass over the data decides each field, and a second one converts.

    table_input    `TableInput` joins the files, and gives each column its field. Start here
    parquet_file   a Parquet file as batches, with what its metadata says of the columns
    csv_file       a CSV file as batches of text: its encoding, its delimiter and its header
    columns        nested columns as flat ones; `Column` finds the shape and the dtype of one
    text_values    the numbers, bools and times in a column of text
    image_values   a column of image files

A value is kept exactly, or the report says what became of it. Importing this package needs pyarrow.
"""

import tfstream.schema.arrow  # noqa: F401  # says what to install if pyarrow is missing
