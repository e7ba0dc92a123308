# For each alert, two hours that fire it, and two similar hours that must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tfstream"}', values: 1x10 0x110}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamDown
        exp_alerts:
          - exp_labels: {severity: critical, job: tfstream}
            exp_annotations:
              summary: The daemon does not answer.
              action: Run systemctl status tfstream and journalctl -u tfstream. Producers hold their samples until it is back.
  - interval: 1m
    input_series:
      - {series: 'up{job="tfstream"}', values: 1x118 0 1}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamDown, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_buffered_bytes', values: 500x120}
      - {series: 'tfstream_samples_total', values: 9x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamIngestStalled
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A stream has samples that are not reaching the disk.
              action: A commit is hanging. Look for disk errors in dmesg, then restart the daemon.
  - interval: 1m
    input_series:
      - {series: 'tfstream_buffered_bytes', values: 500x120}
      - {series: 'tfstream_samples_total', values: 0+9x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamIngestStalled, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_producers', values: 2x120}
      - {series: 'tfstream_samples_total', values: 9x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamNoSamples
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A stream has producers, but gets no samples.
              action: Read the producers' logs. They say what they are waiting for.
  - interval: 1m
    input_series:
      - {series: 'tfstream_producers', values: 0x120}
      - {series: 'tfstream_samples_total', values: 9x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamNoSamples, exp_alerts: []}

  # At 10 minutes one is killed, one hangs, one closes and one is held up. At 40 the first two are restarted.
  - interval: 1m
    input_series:
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="killed", state="sending"}', values: 0x10 stale _x28 0x20}
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="killed", state="lost"}', values: _x11 60+60x28 stale}
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="hung", state="sending"}', values: 0x10 stale _x28 0x20}
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="hung", state="idle"}', values: _x11 60+60x28 stale}
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="closed", state="sending"}', values: 0x10 stale}
      - {series: 'tfstream_producer_silent_seconds{stream="runs", producer="held", state="blocked"}', values: _x11 60+60x49}
    alert_rule_test:
      - {eval_time: 11m, alertname: TfstreamProducerSilent, exp_alerts: []}
      - eval_time: 14m
        alertname: TfstreamProducerSilent
        exp_alerts:
          - exp_labels: {severity: warning, stream: runs, producer: killed}
            exp_annotations:
              summary: The producer killed has stopped sending to runs, and has not closed.
              action: tfstream ls --producers says whether it is lost, has failed, or is idle and may hang. Restart it.
      - eval_time: 30m
        alertname: TfstreamProducerSilent
        exp_alerts:
          - exp_labels: {severity: warning, stream: runs, producer: killed}
            exp_annotations:
              summary: The producer killed has stopped sending to runs, and has not closed.
              action: tfstream ls --producers says whether it is lost, has failed, or is idle and may hang. Restart it.
          - exp_labels: {severity: warning, stream: runs, producer: hung}
            exp_annotations:
              summary: The producer hung has stopped sending to runs, and has not closed.
              action: tfstream ls --producers says whether it is lost, has failed, or is idle and may hang. Restart it.
      - {eval_time: 41m, alertname: TfstreamProducerSilent, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_stream_writable', values: 1x10 0x110}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamStreamNotWritable
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A stream takes no samples.
              action: systemctl status tfstream says why. Free some disk, or run tfstream verify on the stream.
  - interval: 1m
    input_series:
      - {series: 'tfstream_stream_writable', values: 1x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamStreamNotWritable, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_disk_free_bytes', values: 5000-10x120}
      - {series: 'tfstream_min_free_bytes', values: 1000x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The disk will be down to min_free within 6 hours.
              action: Set retention.max_bytes and reload, or grow the disk.
  - interval: 1m
    input_series:
      - {series: 'tfstream_disk_free_bytes', values: 5000-1x120}
      - {series: 'tfstream_min_free_bytes', values: 1000x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamDiskFilling, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_sync_duration_seconds_bucket{le="1"}', values: 0+90x120}
      - {series: 'tfstream_sync_duration_seconds_bucket{le="2.5"}', values: 0+100x120}
      - {series: 'tfstream_sync_duration_seconds_bucket{le="+Inf"}', values: 0+100x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamSlowSyncs
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than 1 sync in 100 takes over a second.
              action: See with iostat -x what else uses the disk, or move the root to a faster one.
  - interval: 1m
    input_series:
      - {series: 'tfstream_sync_duration_seconds_bucket{le="1"}', values: 0+999x120}
      - {series: 'tfstream_sync_duration_seconds_bucket{le="2.5"}', values: 0+1000x120}
      - {series: 'tfstream_sync_duration_seconds_bucket{le="+Inf"}', values: 0+1000x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamSlowSyncs, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_reader_lag_samples{reader="r"}', values: 0+10x120}
      - {series: 'tfstream_samples_total', values: 0+10x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamReaderLag
        exp_alerts:
          - exp_labels: {severity: warning, reader: r}
            exp_annotations:
              summary: A named reader is over 30 minutes behind, and falling back.
              action: Restart or speed up that reader. If it is gone for good, delete its file in ROOT/STREAM/readers.
  - interval: 1m
    input_series:
      - {series: 'tfstream_reader_lag_samples{reader="r"}', values: 9000-10x120}
      - {series: 'tfstream_samples_total', values: 0+10x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamReaderLag, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_dropped_samples_total', values: 0x117 5x2}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamSamplesDropped
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Producers are dropping samples.
              action: Raise their buffer_bytes, give them a spool, or let them block.
  - interval: 1m
    input_series:
      - {series: 'tfstream_dropped_samples_total', values: 0x10 5x110}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamSamplesDropped, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_storage_errors_total', values: 0x117 1x2}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamStorageErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A write, a sync or a recovery has failed.
              action: Read journalctl -u tfstream and dmesg, then run tfstream verify on the root.
  - interval: 1m
    input_series:
      - {series: 'tfstream_storage_errors_total', values: 0x10 1x110}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamStorageErrors, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_archive_backlog_shards', values: 3x120}
      - {series: 'tfstream_archive_backlog_bytes', values: 300x120}
      - {series: 'tfstream_archive_errors_total', values: 0+1x120}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamArchiveBacklog
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Shards are not reaching the archive, so retention cannot delete them.
              action: The log has the store's answer. Check its address, the credentials and the bandwidth.
  - interval: 1m
    input_series:
      - {series: 'tfstream_archive_backlog_shards', values: 200-1x120}
      - {series: 'tfstream_archive_backlog_bytes', values: 2000-10x120}
      - {series: 'tfstream_archive_errors_total', values: 4x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamArchiveBacklog, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_config_last_reload_successful', values: 1x10 0x110}
    alert_rule_test:
      - eval_time: 2h
        alertname: TfstreamReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The daemon refused its file, and would not start with it.
              action: Run tfstream serve --check --config FILE, cure the mistake, and reload.
  - interval: 1m
    input_series:
      - {series: 'tfstream_config_last_reload_successful', values: 1x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TfstreamReloadFailed, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'tfstream_refusals_total{reason="restore"}', values: 0+240x10 2400x110}
      - {series: 'tfstream_refusals_total{reason="archive"}', values: 0+1x120}
    alert_rule_test:
      - eval_time: 2m
        alertname: TfstreamRestoreNeeded
        exp_alerts:
          - exp_labels: {severity: critical, reason: restore}
            exp_annotations:
              summary: Producers are turned away, since the archive has a stream of that name that the root lacks.
              action: The log has the tfstream restore command that brings it back.
      - {eval_time: 20m, alertname: TfstreamRestoreNeeded, exp_alerts: []}
