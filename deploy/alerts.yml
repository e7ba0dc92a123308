# Prometheus alerts for tfstream. To test them: promtool test rules alerts.test.yml
groups:
  - name: tfstream
    rules:
      - alert: TfstreamDown
        expr: up{job="tfstream"} == 0 or absent(up{job="tfstream"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer.
          action: Run systemctl status tfstream and journalctl -u tfstream. Producers hold their samples until it is back.

      - alert: TfstreamIngestStalled
        expr: tfstream_buffered_bytes > 0 and rate(tfstream_samples_total[2m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A stream has samples that are not reaching the disk.
          action: A commit is hanging. Look for disk errors in dmesg, then restart the daemon.

      - alert: TfstreamNoSamples
        expr: tfstream_producers > 0 and rate(tfstream_samples_total[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A stream has producers, but gets no samples.
          action: Read the producers' logs. They say what they are waiting for.

      # A blocked producer has samples that the daemon does not take, which other alerts report.
      - alert: TfstreamProducerSilent
        expr: >-
          max without (state) (
            tfstream_producer_silent_seconds{state=~"lost|failed"} > 120
            or tfstream_producer_silent_seconds{state="idle"} > 900
          )
        labels: {severity: warning}
        annotations:
          summary: The producer {{ $labels.producer }} has stopped sending to {{ $labels.stream }}, and has not closed.
          action: tfstream ls --producers says whether it is lost, has failed, or is idle and may hang. Restart it.

      - alert: TfstreamStreamNotWritable
        expr: tfstream_stream_writable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A stream takes no samples.
          action: systemctl status tfstream says why. Free some disk, or run tfstream verify on the stream.

      - alert: TfstreamDiskFilling
        expr: >-
          predict_linear(tfstream_disk_free_bytes[1h], 6 * 3600)
          < on (job, instance) max by (job, instance) (tfstream_min_free_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk will be down to min_free within 6 hours.
          action: Set retention.max_bytes and reload, or grow the disk.

      - alert: TfstreamSlowSyncs
        expr: histogram_quantile(0.99, rate(tfstream_sync_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1 sync in 100 takes over a second.
          action: See with iostat -x what else uses the disk, or move the root to a faster one.

      - alert: TfstreamReaderLag
        expr: >-
          tfstream_reader_lag_samples > ignoring (reader) group_left increase(tfstream_samples_total[30m])
          and deriv(tfstream_reader_lag_samples[30m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A named reader is over 30 minutes behind, and falling back.
          action: Restart or speed up that reader. If it is gone for good, delete its file in ROOT/STREAM/readers.

      - alert: TfstreamSamplesDropped
        expr: increase(tfstream_dropped_samples_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Producers are dropping samples.
          action: Raise their buffer_bytes, give them a spool, or let them block.

      - alert: TfstreamStorageErrors
        expr: increase(tfstream_storage_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A write, a sync or a recovery has failed.
          action: Read journalctl -u tfstream and dmesg, then run tfstream verify on the root.

      - alert: TfstreamArchiveBacklog
        expr: >-
          min_over_time(tfstream_archive_backlog_shards[30m]) > 0
          and (delta(tfstream_archive_backlog_bytes[30m]) > 0 or increase(tfstream_archive_errors_total[30m]) > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Shards are not reaching the archive, so retention cannot delete them.
          action: The log has the store's answer. Check its address, the credentials and the bandwidth.

      - alert: TfstreamRestoreNeeded
        expr: increase(tfstream_refusals_total{reason=~"restore|archive_conflict"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Producers are turned away, since the archive has a stream of that name that the root lacks.
          action: The log has the tfstream restore command that brings it back.

      - alert: TfstreamReloadFailed
        expr: tfstream_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon refused its file, and would not start with it.
          action: Run tfstream serve --check --config FILE, cure the mistake, and reload.
