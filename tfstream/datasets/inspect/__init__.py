"""What `tfstream inspect` shows of a stream, a dataset or TFRecord files.

    summary   counts, shards and the schema, as JSON. Start here
    preview   a bounded, seeded sample of the values, for `--html`
    html      the page, from a summary and a preview
    charts    its histograms, scatter plots and thumbnails

Damage does not raise here. It is listed in `problems`, and the rest of the data is still described.
"""
