# tfstream serve --config config/tfstream.yaml
#
# Every key is optional, and all but `streams` show their defaults here. Add --check to print the settings in force.
# Relative paths start at the folder of this file. docs/configuration.md has the details.

root: ./tfstream-data
ingest: tcp://127.0.0.1:7450    # producers connect here; ipc:///path works too
reader: tcp://127.0.0.1:7451    # readers connect here
metrics: 127.0.0.1:7452         # /metrics, /healthz and /readyz; or off
ipc_mode: 660                   # who may open an ipc socket

min_free: 1GiB                  # with less free disk, producers wait

shard:                          # a shard is sealed at the first bound that it reaches
  max_bytes: 256MiB
  max_age: 10m

retention:                      # for each stream; by default nothing is deleted
  max_bytes: none               # such as 500GB
  max_age: none                 # such as 30d
  wait_for: []                  # named readers that max_age waits for

streams:                        # what differs for one stream
  cartpole:
    shard:
      max_bytes: 64MiB

archive:                        # sealed shards are copied to an object store
  # url: s3://bucket/prefix
  # endpoint: https://store.example:9000
  # region: eu-west-1
  # stop_timeout: 5m            # how long a clean stop may go on uploading

auth:                           # needed to listen beyond this host; see docs/security.md
  # keys: daemon.key
  # clients:
  #   simulator: {key: simulator.pub, write: [cartpole, "sim-*"]}
  #   trainer: {key: trainer.pub, read: ["*"]}
  #   # `admin` lists the streams that a client may trim and remove.

log:
  level: info                   # debug, info, warning or error
  format: text                  # or json
