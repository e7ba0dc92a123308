"""What happens to a shard once it is complete. Start with `housekeeper`.

housekeeper    a stream's housekeeping task: it runs the rest, so that no commit waits for them
sealing        gives a shard its index, its column file and its final name
scalar_copies  keeps the scalars of unsealed shards, from which `sealing` makes their column files
retention      deletes sealed shards, oldest first; `shard_age` says how old they are at least
"""
