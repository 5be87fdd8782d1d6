# Made by tools/generate.py in the gradvitals repository, from the list of alerts in tools/alerts.py.
apiVersion: 1
groups:
- orgId: 1
  name: incidents
  folder: gradvitals
  interval: 10s
  rules:
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="non_finite"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsNonFinite
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: 'If the update was applied, the weights are spoiled: stop the job, and resume from a checkpoint at or before
        the last clean step. Look at the named module and batch first. If one host is named again and again, take it out.'
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: nonfinite
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="loss_scale_collapse"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsLossScaleCollapse
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: 'Every update is being skipped, so the job only burns time. Stop it. The overflow does not depend on the scale:
        run the named module in bfloat16 or float32.'
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: lossscalecollapse
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="loss_spike"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsLossSpike
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: See on the page whether the loss is coming back. If not, resume from before the first bad step, with those
        batches skipped or a lower learning rate.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: lossspike
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="exploding_gradients"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsExplodingGradients
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: 'If it is critical, the loss has followed: resume from before the first bad step. Otherwise check that clipping
        is on, and look in the heat map for the layer that grew first.'
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: explodinggradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="no_progress"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsNoProgress
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Try to overfit one batch. Check the learning rate, the sign of the loss, and that the labels go with the inputs.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: noprogress
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="vanishing_gradients"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsVanishingGradients
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: The named layers are not learning. Check their initialisation, and the residual connections and normalisation
        after them.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: vanishinggradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="missing_gradients"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsMissingGradients
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Look for a `detach` or `no_grad` between the named parameters and the loss. If they are unused on purpose,
        freeze them.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: missinggradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="zero_gradients"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsZeroGradients
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Look for a mask, clamp, rounding or zero weight between the named parameters and the loss.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: zerogradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="saturation"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsSaturation
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Scale down what goes into the named module, or normalise it. Near the float16 limit, move it to bfloat16 before
        it overflows.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: saturation
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="dead_units"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsDeadUnits
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Dead units do not come back. Resume from before the first bad step with a lower learning rate, or use a leaky
        activation.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: deadunits
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="stale_gradients"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsStaleGradients
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Gradients from earlier steps are being applied again. Make every path through the loop call `zero_grad`, and
        restart.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: stalegradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="not_optimized"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsNotOptimized
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Build the optimizer after the last change to the model, and check its groups and their rates.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: notoptimized
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="replica_mismatch"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsReplicaMismatch
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: The ranks are training different models, and a checkpoint holds only one. Stop the job. Look for a call of
        `.module`, or a clip or skip that only some ranks make.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: replicamismatch
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="tensor_conflict"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsTensorConflict
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: If the parameter is split on purpose, pass `sharded=`. Otherwise find what changed its shape, dtype or tie.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: tensorconflict
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="identity_mismatch"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsIdentityMismatch
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Check that the named ranks have the same script and environment, and that two launches do not share a run name.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: identitymismatch
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="suspect_rank"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsSuspectRank
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Check the named rank's data. If the trouble stays with its host after a restart, test the host.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: suspectrank
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="rank_silent"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsRankSilent
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: 'Read the named rank''s log and the scheduler''s, and look for an out-of-memory kill on its host. Its peers
        may be hanging and holding their machines: cancel the job and resume.'
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: ranksilent
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="run_stalled"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsRunStalled
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Take a stack of the rank that is somewhere else than its peers, with `py-spy dump`. Check the data source and
        the interconnect, and then restart from the last checkpoint.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: runstalled
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (run, kind, severity, step, where, rank, message, page) (max_over_time(gradvitals_alert_timestamp_seconds{kind="monitoring_gap"}[15m]))
          < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsMonitoringGap
    annotations:
      summary: '{{ $labels.message }}'
      link: '{{ $labels.page }}'
      runbook: Training is unharmed, but part of it went unchecked. The rank's log or the collector's says why.
    keepFiringFor: 1m
    labels: {}
    missing_series_evals_to_resolve: 6
    uid: monitoringgap
- orgId: 1
  name: audit
  folder: gradvitals
  interval: 10s
  rules:
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="missing_gradients"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditMissingGradients
    annotations:
      summary: The audit of {{ $labels.run }} lists missing_gradients.
      runbook: A resting expert is normal. If it lasts, GradvitalsMissingGradients follows.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: missing_gradients
    missing_series_evals_to_resolve: 6
    uid: auditmissinggradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="zero_gradients"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditZeroGradients
    annotations:
      summary: The audit of {{ $labels.run }} lists zero_gradients.
      runbook: LoRA's first step is normal. If it lasts, GradvitalsZeroGradients follows.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: zero_gradients
    missing_series_evals_to_resolve: 6
    uid: auditzerogradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="non_finite_gradients"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditNonFiniteGradients
    annotations:
      summary: The audit of {{ $labels.run }} lists non_finite_gradients.
      runbook: A step that a loss scaler skips is normal. Otherwise see GradvitalsNonFinite.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: non_finite_gradients
    missing_series_evals_to_resolve: 6
    uid: auditnonfinitegradients
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="tensor_conflicts"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditTensorConflicts
    annotations:
      summary: The audit of {{ $labels.run }} lists tensor_conflicts.
      runbook: The figures of those parameters are unknown. See GradvitalsTensorConflict.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: tensor_conflicts
    missing_series_evals_to_resolve: 6
    uid: audittensorconflicts
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="gradient_conflicts"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditGradientConflicts
    annotations:
      summary: The audit of {{ $labels.run }} lists gradient_conflicts.
      runbook: The global norm is unknown meanwhile. See GradvitalsReplicaMismatch.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: gradient_conflicts
    missing_series_evals_to_resolve: 6
    uid: auditgradientconflicts
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="identity_mismatches"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditIdentityMismatches
    annotations:
      summary: The audit of {{ $labels.run }} lists identity_mismatches.
      runbook: See GradvitalsIdentityMismatch.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: identity_mismatches
    missing_series_evals_to_resolve: 6
    uid: auditidentitymismatches
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="first_non_finite_step"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditFirstNonFiniteStep
    annotations:
      summary: The audit of {{ $labels.run }} lists first_non_finite_step.
      runbook: It stays until the run is restarted. Trust no checkpoint from after that step.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: first_non_finite_step
    missing_series_evals_to_resolve: 6
    uid: auditfirstnonfinitestep
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (run) (max_over_time(gradvitals_audit_findings{field="saturating_activations"}[5m])) > 0
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsAuditSaturatingActivations
    annotations:
      summary: The audit of {{ $labels.run }} lists saturating_activations.
      runbook: A confident last layer is normal. Otherwise GradvitalsSaturation follows.
    keepFiringFor: 1m
    labels:
      severity: audit
      audit: saturating_activations
    missing_series_evals_to_resolve: 6
    uid: auditsaturatingactivations
- orgId: 1
  name: collector
  folder: gradvitals
  interval: 10s
  rules:
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: up{job="gradvitals"} == 0 or absent(up{job="gradvitals"})
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 3m
    noDataState: OK
    title: GradvitalsCollectorDown
    annotations:
      summary: 'No run is being watched: Prometheus cannot scrape the collector {{ $labels.instance }}'
      runbook: Start it again on the same state folder, and the agents will send what they hold. If it is running, check the
        read credential and the target's page in Prometheus.
    keepFiringFor: 1m
    labels:
      severity: critical
    missing_series_evals_to_resolve: 6
    uid: collectordown
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: count(up{job="gradvitals"}) < max_over_time(count(up{job="gradvitals"})[1h:1m])
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 5m
    noDataState: OK
    title: GradvitalsShardMissing
    annotations:
      summary: A collector has gone from Prometheus's targets, so its runs are not being watched.
      runbook: Look for a pod that is pending or deleted. After a planned removal, silence this for an hour.
    keepFiringFor: 1m
    labels:
      severity: critical
    missing_series_evals_to_resolve: 6
    uid: shardmissing
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: time() - max by (instance) (max_over_time(gradvitals_store_last_error_timestamp_seconds[15m])) < 600
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 0s
    noDataState: OK
    title: GradvitalsStoreFailing
    annotations:
      summary: The store of the collector {{ $labels.instance }} cannot be written, or was found damaged.
      runbook: 'The collector''s log says which. Free some of its disk: it goes on by itself. Do not restart it meanwhile.'
    keepFiringFor: 1m
    labels:
      severity: warning
    missing_series_evals_to_resolve: 6
    uid: storefailing
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: max by (instance) (gradvitals_connected_ranks / gradvitals_connected_ranks_limit) > 0.9
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: is_number($A)
        type: math
        refId: B
      refId: B
    execErrState: KeepLast
    for: 5m
    noDataState: OK
    title: GradvitalsCollectorNearlyFull
    annotations:
      summary: The collector {{ $labels.instance }} will soon refuse ranks.
      runbook: Raise its limit on open files, or add a shard.
    keepFiringFor: 1m
    labels:
      severity: warning
    missing_series_evals_to_resolve: 6
    uid: collectornearlyfull
- orgId: 1
  name: prometheus
  folder: gradvitals
  interval: 10s
  rules:
  - condition: B
    data:
    - datasourceUid: gradvitals-prometheus
      model:
        expr: vector(1)
        datasource:
          type: prometheus
          uid: gradvitals-prometheus
        instant: true
        legendFormat: ''
        range: false
        refId: A
      refId: A
      relativeTimeRange:
        from: 900
        to: 0
    - datasourceUid: __expr__
      model:
        expression: $A != 1
        type: math
        refId: B
      refId: B
    execErrState: Alerting
    for: 1m
    noDataState: Alerting
    title: GradvitalsPrometheusDown
    annotations:
      summary: Grafana cannot query Prometheus, so incidents may notify nobody.
      runbook: Start Prometheus again, and the incidents that it has missed will fire. Until then, watch the collector's page.
        If Prometheus is running, repair Grafana's data source.
    keepFiringFor: 1m
    labels:
      severity: critical
    uid: prometheusdown
