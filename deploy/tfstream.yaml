# The settings of tfstream.service. After a change: systemctl reload tfstream
# Every user can read this file, so put the archive's AWS_* secrets in /etc/tfstream/environment.

root: /var/lib/tfstream
ingest: tcp://127.0.0.1:7450        # tcp://0.0.0.0:7450 takes producers from other hosts
reader: tcp://127.0.0.1:7451
metrics: 127.0.0.1:7452

retention:                          # for each stream; by default nothing is deleted
  # max_bytes: 500GB
  # max_age: 30d

auth:
  keys: daemon.key
  clients:                          # tfstream keygen NAME --daemon /etc/tfstream/daemon.pub
    producer: {key: producer.pub, write: ["*"]}
    reader: {key: reader.pub, read: ["*"]}
    admin: {key: admin.pub, read: ["*"], admin: ["*"]}
