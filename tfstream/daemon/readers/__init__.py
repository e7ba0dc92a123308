"""The daemon's side of the reader socket. Start with `reader_loop`.

reader loop     `reader_loop` holds requests until their samples exist; `read_throttle` puts ingest before catch-up
                reads, and `reply_budget` bounds the memory of large replies
                `open_requests` has what is not yet answered, and `recent_readers` what is kept between requests
read workers    `read_requests` answers one request, from a stream's files
HTTP            `reader_lag` tells the metrics how far named readers are behind
"""
