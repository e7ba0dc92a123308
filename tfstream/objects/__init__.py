"""Object stores: listing, ranged reads, a cache, and uploads that never overwrite. It knows nothing of records.

    bucket           `Bucket`, which everything else uses: picks a backend by URL, and retries. Start here
    backend          the interface of a backend, which makes one attempt at a request
    s3_backend       s3://, through botocore
    folder_backend   file://
    fsspec_backend   every other scheme
    driver_errors    sorts errors into transient and permanent, and keeps secrets out of their messages
    prefetch         read-ahead for sequential reads, and the coalescing of scattered ones
    cache            chunks of objects on the local disk, shared by the processes of a host
    workers          the thread pools for downloads and for the parts of uploads

A `Bucket` call blocks its caller's thread, and any thread may make one. Pool threads start on first use, and again
after a fork.
"""
