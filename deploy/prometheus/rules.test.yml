# Made by tools/generate.py in the gradvitals repository, from the list of alerts in tools/alerts.py.
rule_files:
- rules.yml
tests:
- name: GradvitalsNonFinite
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="non_finite", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsNonFinite
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsNonFinite
    exp_alerts:
    - exp_labels:
        run: r
        kind: non_finite
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If the update was applied, the weights are spoiled: stop the job, and resume from a checkpoint at or before
          the last clean step. Look at the named module and batch first. If one host is named again and again, take it out.'
  - eval_time: 3m
    alertname: GradvitalsNonFinite
    exp_alerts:
    - exp_labels:
        run: r
        kind: non_finite
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If the update was applied, the weights are spoiled: stop the job, and resume from a checkpoint at or before
          the last clean step. Look at the named module and batch first. If one host is named again and again, take it out.'
  - eval_time: 10m
    alertname: GradvitalsNonFinite
    exp_alerts:
    - exp_labels:
        run: r
        kind: non_finite
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If the update was applied, the weights are spoiled: stop the job, and resume from a checkpoint at or before
          the last clean step. Look at the named module and batch first. If one host is named again and again, take it out.'
  - eval_time: 11m
    alertname: GradvitalsNonFinite
    exp_alerts: []
- name: GradvitalsLossScaleCollapse
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="loss_scale_collapse", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsLossScaleCollapse
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsLossScaleCollapse
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_scale_collapse
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Every update is being skipped, so the job only burns time. Stop it. The overflow does not depend on the
          scale: run the named module in bfloat16 or float32.'
  - eval_time: 3m
    alertname: GradvitalsLossScaleCollapse
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_scale_collapse
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Every update is being skipped, so the job only burns time. Stop it. The overflow does not depend on the
          scale: run the named module in bfloat16 or float32.'
  - eval_time: 10m
    alertname: GradvitalsLossScaleCollapse
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_scale_collapse
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Every update is being skipped, so the job only burns time. Stop it. The overflow does not depend on the
          scale: run the named module in bfloat16 or float32.'
  - eval_time: 11m
    alertname: GradvitalsLossScaleCollapse
    exp_alerts: []
- name: GradvitalsLossSpike
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="loss_spike", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsLossSpike
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsLossSpike
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_spike
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: See on the page whether the loss is coming back. If not, resume from before the first bad step, with those
          batches skipped or a lower learning rate.
  - eval_time: 3m
    alertname: GradvitalsLossSpike
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_spike
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: See on the page whether the loss is coming back. If not, resume from before the first bad step, with those
          batches skipped or a lower learning rate.
  - eval_time: 10m
    alertname: GradvitalsLossSpike
    exp_alerts:
    - exp_labels:
        run: r
        kind: loss_spike
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: See on the page whether the loss is coming back. If not, resume from before the first bad step, with those
          batches skipped or a lower learning rate.
  - eval_time: 11m
    alertname: GradvitalsLossSpike
    exp_alerts: []
- name: GradvitalsExplodingGradients
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="exploding_gradients", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsExplodingGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsExplodingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: exploding_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If it is critical, the loss has followed: resume from before the first bad step. Otherwise check that clipping
          is on, and look in the heat map for the layer that grew first.'
  - eval_time: 3m
    alertname: GradvitalsExplodingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: exploding_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If it is critical, the loss has followed: resume from before the first bad step. Otherwise check that clipping
          is on, and look in the heat map for the layer that grew first.'
  - eval_time: 10m
    alertname: GradvitalsExplodingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: exploding_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'If it is critical, the loss has followed: resume from before the first bad step. Otherwise check that clipping
          is on, and look in the heat map for the layer that grew first.'
  - eval_time: 11m
    alertname: GradvitalsExplodingGradients
    exp_alerts: []
- name: GradvitalsNoProgress
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="no_progress", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsNoProgress
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsNoProgress
    exp_alerts:
    - exp_labels:
        run: r
        kind: no_progress
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Try to overfit one batch. Check the learning rate, the sign of the loss, and that the labels go with the
          inputs.
  - eval_time: 3m
    alertname: GradvitalsNoProgress
    exp_alerts:
    - exp_labels:
        run: r
        kind: no_progress
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Try to overfit one batch. Check the learning rate, the sign of the loss, and that the labels go with the
          inputs.
  - eval_time: 10m
    alertname: GradvitalsNoProgress
    exp_alerts:
    - exp_labels:
        run: r
        kind: no_progress
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Try to overfit one batch. Check the learning rate, the sign of the loss, and that the labels go with the
          inputs.
  - eval_time: 11m
    alertname: GradvitalsNoProgress
    exp_alerts: []
- name: GradvitalsVanishingGradients
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="vanishing_gradients", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsVanishingGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsVanishingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: vanishing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The named layers are not learning. Check their initialisation, and the residual connections and normalisation
          after them.
  - eval_time: 3m
    alertname: GradvitalsVanishingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: vanishing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The named layers are not learning. Check their initialisation, and the residual connections and normalisation
          after them.
  - eval_time: 10m
    alertname: GradvitalsVanishingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: vanishing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The named layers are not learning. Check their initialisation, and the residual connections and normalisation
          after them.
  - eval_time: 11m
    alertname: GradvitalsVanishingGradients
    exp_alerts: []
- name: GradvitalsMissingGradients
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="missing_gradients", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsMissingGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsMissingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: missing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a `detach` or `no_grad` between the named parameters and the loss. If they are unused on purpose,
          freeze them.
  - eval_time: 3m
    alertname: GradvitalsMissingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: missing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a `detach` or `no_grad` between the named parameters and the loss. If they are unused on purpose,
          freeze them.
  - eval_time: 10m
    alertname: GradvitalsMissingGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: missing_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a `detach` or `no_grad` between the named parameters and the loss. If they are unused on purpose,
          freeze them.
  - eval_time: 11m
    alertname: GradvitalsMissingGradients
    exp_alerts: []
- name: GradvitalsZeroGradients
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="zero_gradients", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsZeroGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsZeroGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: zero_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a mask, clamp, rounding or zero weight between the named parameters and the loss.
  - eval_time: 3m
    alertname: GradvitalsZeroGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: zero_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a mask, clamp, rounding or zero weight between the named parameters and the loss.
  - eval_time: 10m
    alertname: GradvitalsZeroGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: zero_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Look for a mask, clamp, rounding or zero weight between the named parameters and the loss.
  - eval_time: 11m
    alertname: GradvitalsZeroGradients
    exp_alerts: []
- name: GradvitalsSaturation
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="saturation", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsSaturation
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsSaturation
    exp_alerts:
    - exp_labels:
        run: r
        kind: saturation
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Scale down what goes into the named module, or normalise it. Near the float16 limit, move it to bfloat16
          before it overflows.
  - eval_time: 3m
    alertname: GradvitalsSaturation
    exp_alerts:
    - exp_labels:
        run: r
        kind: saturation
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Scale down what goes into the named module, or normalise it. Near the float16 limit, move it to bfloat16
          before it overflows.
  - eval_time: 10m
    alertname: GradvitalsSaturation
    exp_alerts:
    - exp_labels:
        run: r
        kind: saturation
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Scale down what goes into the named module, or normalise it. Near the float16 limit, move it to bfloat16
          before it overflows.
  - eval_time: 11m
    alertname: GradvitalsSaturation
    exp_alerts: []
- name: GradvitalsDeadUnits
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="dead_units", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsDeadUnits
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsDeadUnits
    exp_alerts:
    - exp_labels:
        run: r
        kind: dead_units
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Dead units do not come back. Resume from before the first bad step with a lower learning rate, or use a leaky
          activation.
  - eval_time: 3m
    alertname: GradvitalsDeadUnits
    exp_alerts:
    - exp_labels:
        run: r
        kind: dead_units
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Dead units do not come back. Resume from before the first bad step with a lower learning rate, or use a leaky
          activation.
  - eval_time: 10m
    alertname: GradvitalsDeadUnits
    exp_alerts:
    - exp_labels:
        run: r
        kind: dead_units
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Dead units do not come back. Resume from before the first bad step with a lower learning rate, or use a leaky
          activation.
  - eval_time: 11m
    alertname: GradvitalsDeadUnits
    exp_alerts: []
- name: GradvitalsStaleGradients
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="stale_gradients", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsStaleGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsStaleGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: stale_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Gradients from earlier steps are being applied again. Make every path through the loop call `zero_grad`,
          and restart.
  - eval_time: 3m
    alertname: GradvitalsStaleGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: stale_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Gradients from earlier steps are being applied again. Make every path through the loop call `zero_grad`,
          and restart.
  - eval_time: 10m
    alertname: GradvitalsStaleGradients
    exp_alerts:
    - exp_labels:
        run: r
        kind: stale_gradients
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Gradients from earlier steps are being applied again. Make every path through the loop call `zero_grad`,
          and restart.
  - eval_time: 11m
    alertname: GradvitalsStaleGradients
    exp_alerts: []
- name: GradvitalsNotOptimized
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="not_optimized", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsNotOptimized
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsNotOptimized
    exp_alerts:
    - exp_labels:
        run: r
        kind: not_optimized
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Build the optimizer after the last change to the model, and check its groups and their rates.
  - eval_time: 3m
    alertname: GradvitalsNotOptimized
    exp_alerts:
    - exp_labels:
        run: r
        kind: not_optimized
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Build the optimizer after the last change to the model, and check its groups and their rates.
  - eval_time: 10m
    alertname: GradvitalsNotOptimized
    exp_alerts:
    - exp_labels:
        run: r
        kind: not_optimized
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Build the optimizer after the last change to the model, and check its groups and their rates.
  - eval_time: 11m
    alertname: GradvitalsNotOptimized
    exp_alerts: []
- name: GradvitalsReplicaMismatch
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="replica_mismatch", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsReplicaMismatch
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsReplicaMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: replica_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The ranks are training different models, and a checkpoint holds only one. Stop the job. Look for a call of
          `.module`, or a clip or skip that only some ranks make.
  - eval_time: 3m
    alertname: GradvitalsReplicaMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: replica_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The ranks are training different models, and a checkpoint holds only one. Stop the job. Look for a call of
          `.module`, or a clip or skip that only some ranks make.
  - eval_time: 10m
    alertname: GradvitalsReplicaMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: replica_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: The ranks are training different models, and a checkpoint holds only one. Stop the job. Look for a call of
          `.module`, or a clip or skip that only some ranks make.
  - eval_time: 11m
    alertname: GradvitalsReplicaMismatch
    exp_alerts: []
- name: GradvitalsTensorConflict
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="tensor_conflict", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsTensorConflict
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsTensorConflict
    exp_alerts:
    - exp_labels:
        run: r
        kind: tensor_conflict
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: If the parameter is split on purpose, pass `sharded=`. Otherwise find what changed its shape, dtype or tie.
  - eval_time: 3m
    alertname: GradvitalsTensorConflict
    exp_alerts:
    - exp_labels:
        run: r
        kind: tensor_conflict
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: If the parameter is split on purpose, pass `sharded=`. Otherwise find what changed its shape, dtype or tie.
  - eval_time: 10m
    alertname: GradvitalsTensorConflict
    exp_alerts:
    - exp_labels:
        run: r
        kind: tensor_conflict
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: If the parameter is split on purpose, pass `sharded=`. Otherwise find what changed its shape, dtype or tie.
  - eval_time: 11m
    alertname: GradvitalsTensorConflict
    exp_alerts: []
- name: GradvitalsIdentityMismatch
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="identity_mismatch", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsIdentityMismatch
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsIdentityMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: identity_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check that the named ranks have the same script and environment, and that two launches do not share a run
          name.
  - eval_time: 3m
    alertname: GradvitalsIdentityMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: identity_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check that the named ranks have the same script and environment, and that two launches do not share a run
          name.
  - eval_time: 10m
    alertname: GradvitalsIdentityMismatch
    exp_alerts:
    - exp_labels:
        run: r
        kind: identity_mismatch
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check that the named ranks have the same script and environment, and that two launches do not share a run
          name.
  - eval_time: 11m
    alertname: GradvitalsIdentityMismatch
    exp_alerts: []
- name: GradvitalsSuspectRank
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="suspect_rank", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsSuspectRank
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsSuspectRank
    exp_alerts:
    - exp_labels:
        run: r
        kind: suspect_rank
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check the named rank's data. If the trouble stays with its host after a restart, test the host.
  - eval_time: 3m
    alertname: GradvitalsSuspectRank
    exp_alerts:
    - exp_labels:
        run: r
        kind: suspect_rank
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check the named rank's data. If the trouble stays with its host after a restart, test the host.
  - eval_time: 10m
    alertname: GradvitalsSuspectRank
    exp_alerts:
    - exp_labels:
        run: r
        kind: suspect_rank
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Check the named rank's data. If the trouble stays with its host after a restart, test the host.
  - eval_time: 11m
    alertname: GradvitalsSuspectRank
    exp_alerts: []
- name: GradvitalsRankSilent
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="rank_silent", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsRankSilent
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsRankSilent
    exp_alerts:
    - exp_labels:
        run: r
        kind: rank_silent
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Read the named rank''s log and the scheduler''s, and look for an out-of-memory kill on its host. Its peers
          may be hanging and holding their machines: cancel the job and resume.'
  - eval_time: 3m
    alertname: GradvitalsRankSilent
    exp_alerts:
    - exp_labels:
        run: r
        kind: rank_silent
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Read the named rank''s log and the scheduler''s, and look for an out-of-memory kill on its host. Its peers
          may be hanging and holding their machines: cancel the job and resume.'
  - eval_time: 10m
    alertname: GradvitalsRankSilent
    exp_alerts:
    - exp_labels:
        run: r
        kind: rank_silent
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: 'Read the named rank''s log and the scheduler''s, and look for an out-of-memory kill on its host. Its peers
          may be hanging and holding their machines: cancel the job and resume.'
  - eval_time: 11m
    alertname: GradvitalsRankSilent
    exp_alerts: []
- name: GradvitalsRunStalled
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="run_stalled", severity="critical", step="7", message="r step
      7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsRunStalled
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsRunStalled
    exp_alerts:
    - exp_labels:
        run: r
        kind: run_stalled
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Take a stack of the rank that is somewhere else than its peers, with `py-spy dump`. Check the data source
          and the interconnect, and then restart from the last checkpoint.
  - eval_time: 3m
    alertname: GradvitalsRunStalled
    exp_alerts:
    - exp_labels:
        run: r
        kind: run_stalled
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Take a stack of the rank that is somewhere else than its peers, with `py-spy dump`. Check the data source
          and the interconnect, and then restart from the last checkpoint.
  - eval_time: 10m
    alertname: GradvitalsRunStalled
    exp_alerts:
    - exp_labels:
        run: r
        kind: run_stalled
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Take a stack of the rank that is somewhere else than its peers, with `py-spy dump`. Check the data source
          and the interconnect, and then restart from the last checkpoint.
  - eval_time: 11m
    alertname: GradvitalsRunStalled
    exp_alerts: []
- name: GradvitalsMonitoringGap
  interval: 1m
  input_series:
  - series: 'gradvitals_alert_timestamp_seconds{run="r", kind="monitoring_gap", severity="critical", step="7", message="r
      step 7: bad.", page="p"}'
    values: _ 60 stale _ 60x20
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsMonitoringGap
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsMonitoringGap
    exp_alerts:
    - exp_labels:
        run: r
        kind: monitoring_gap
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Training is unharmed, but part of it went unchecked. The rank's log or the collector's says why.
  - eval_time: 3m
    alertname: GradvitalsMonitoringGap
    exp_alerts:
    - exp_labels:
        run: r
        kind: monitoring_gap
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Training is unharmed, but part of it went unchecked. The rank's log or the collector's says why.
  - eval_time: 10m
    alertname: GradvitalsMonitoringGap
    exp_alerts:
    - exp_labels:
        run: r
        kind: monitoring_gap
        severity: critical
        step: '7'
        message: 'r step 7: bad.'
        page: p
      exp_annotations:
        summary: 'r step 7: bad.'
        link: p
        runbook: Training is unharmed, but part of it went unchecked. The rank's log or the collector's says why.
  - eval_time: 11m
    alertname: GradvitalsMonitoringGap
    exp_alerts: []
- name: GradvitalsAuditMissingGradients
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="missing_gradients"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditMissingGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditMissingGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: missing_gradients
      exp_annotations:
        summary: The audit of r lists missing_gradients.
        runbook: A resting expert is normal. If it lasts, GradvitalsMissingGradients follows.
  - eval_time: 2m
    alertname: GradvitalsAuditMissingGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: missing_gradients
      exp_annotations:
        summary: The audit of r lists missing_gradients.
        runbook: A resting expert is normal. If it lasts, GradvitalsMissingGradients follows.
  - eval_time: 7m
    alertname: GradvitalsAuditMissingGradients
    exp_alerts: []
- name: GradvitalsAuditZeroGradients
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="zero_gradients"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditZeroGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditZeroGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: zero_gradients
      exp_annotations:
        summary: The audit of r lists zero_gradients.
        runbook: LoRA's first step is normal. If it lasts, GradvitalsZeroGradients follows.
  - eval_time: 2m
    alertname: GradvitalsAuditZeroGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: zero_gradients
      exp_annotations:
        summary: The audit of r lists zero_gradients.
        runbook: LoRA's first step is normal. If it lasts, GradvitalsZeroGradients follows.
  - eval_time: 7m
    alertname: GradvitalsAuditZeroGradients
    exp_alerts: []
- name: GradvitalsAuditNonFiniteGradients
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="non_finite_gradients"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditNonFiniteGradients
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditNonFiniteGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: non_finite_gradients
      exp_annotations:
        summary: The audit of r lists non_finite_gradients.
        runbook: A step that a loss scaler skips is normal. Otherwise see GradvitalsNonFinite.
  - eval_time: 2m
    alertname: GradvitalsAuditNonFiniteGradients
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: non_finite_gradients
      exp_annotations:
        summary: The audit of r lists non_finite_gradients.
        runbook: A step that a loss scaler skips is normal. Otherwise see GradvitalsNonFinite.
  - eval_time: 7m
    alertname: GradvitalsAuditNonFiniteGradients
    exp_alerts: []
- name: GradvitalsAuditTensorConflicts
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="tensor_conflicts"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditTensorConflicts
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditTensorConflicts
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: tensor_conflicts
      exp_annotations:
        summary: The audit of r lists tensor_conflicts.
        runbook: The figures of those parameters are unknown. See GradvitalsTensorConflict.
  - eval_time: 2m
    alertname: GradvitalsAuditTensorConflicts
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: tensor_conflicts
      exp_annotations:
        summary: The audit of r lists tensor_conflicts.
        runbook: The figures of those parameters are unknown. See GradvitalsTensorConflict.
  - eval_time: 7m
    alertname: GradvitalsAuditTensorConflicts
    exp_alerts: []
- name: GradvitalsAuditGradientConflicts
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="gradient_conflicts"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditGradientConflicts
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditGradientConflicts
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: gradient_conflicts
      exp_annotations:
        summary: The audit of r lists gradient_conflicts.
        runbook: The global norm is unknown meanwhile. See GradvitalsReplicaMismatch.
  - eval_time: 2m
    alertname: GradvitalsAuditGradientConflicts
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: gradient_conflicts
      exp_annotations:
        summary: The audit of r lists gradient_conflicts.
        runbook: The global norm is unknown meanwhile. See GradvitalsReplicaMismatch.
  - eval_time: 7m
    alertname: GradvitalsAuditGradientConflicts
    exp_alerts: []
- name: GradvitalsAuditIdentityMismatches
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="identity_mismatches"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditIdentityMismatches
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditIdentityMismatches
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: identity_mismatches
      exp_annotations:
        summary: The audit of r lists identity_mismatches.
        runbook: See GradvitalsIdentityMismatch.
  - eval_time: 2m
    alertname: GradvitalsAuditIdentityMismatches
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: identity_mismatches
      exp_annotations:
        summary: The audit of r lists identity_mismatches.
        runbook: See GradvitalsIdentityMismatch.
  - eval_time: 7m
    alertname: GradvitalsAuditIdentityMismatches
    exp_alerts: []
- name: GradvitalsAuditFirstNonFiniteStep
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="first_non_finite_step"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditFirstNonFiniteStep
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditFirstNonFiniteStep
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: first_non_finite_step
      exp_annotations:
        summary: The audit of r lists first_non_finite_step.
        runbook: It stays until the run is restarted. Trust no checkpoint from after that step.
  - eval_time: 2m
    alertname: GradvitalsAuditFirstNonFiniteStep
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: first_non_finite_step
      exp_annotations:
        summary: The audit of r lists first_non_finite_step.
        runbook: It stays until the run is restarted. Trust no checkpoint from after that step.
  - eval_time: 7m
    alertname: GradvitalsAuditFirstNonFiniteStep
    exp_alerts: []
- name: GradvitalsAuditSaturatingActivations
  interval: 1m
  input_series:
  - series: gradvitals_audit_findings{run="r", field="saturating_activations"}
    values: 0 2 stale 0x9
  alert_rule_test:
  - eval_time: 0m
    alertname: GradvitalsAuditSaturatingActivations
    exp_alerts: []
  - eval_time: 1m
    alertname: GradvitalsAuditSaturatingActivations
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: saturating_activations
      exp_annotations:
        summary: The audit of r lists saturating_activations.
        runbook: A confident last layer is normal. Otherwise GradvitalsSaturation follows.
  - eval_time: 2m
    alertname: GradvitalsAuditSaturatingActivations
    exp_alerts:
    - exp_labels:
        run: r
        severity: audit
        audit: saturating_activations
      exp_annotations:
        summary: The audit of r lists saturating_activations.
        runbook: A confident last layer is normal. Otherwise GradvitalsSaturation follows.
  - eval_time: 7m
    alertname: GradvitalsAuditSaturatingActivations
    exp_alerts: []
- name: GradvitalsCollectorDown
  interval: 1m
  input_series:
  - series: up{job="gradvitals", instance="i"}
    values: 1 0 1 0x4 1
  alert_rule_test:
  - eval_time: 1m
    alertname: GradvitalsCollectorDown
    exp_alerts: []
  - eval_time: 5m
    alertname: GradvitalsCollectorDown
    exp_alerts: []
  - eval_time: 6m
    alertname: GradvitalsCollectorDown
    exp_alerts:
    - exp_labels:
        job: gradvitals
        instance: i
        severity: critical
      exp_annotations:
        summary: 'No run is being watched: Prometheus cannot scrape the collector i'
        runbook: Start it again on the same state folder, and the agents will send what they hold. If it is running, check
          the read credential and the target's page in Prometheus.
  - eval_time: 8m
    alertname: GradvitalsCollectorDown
    exp_alerts: []
- name: GradvitalsShardMissing
  interval: 1m
  input_series:
  - series: up{job="gradvitals", instance="a"}
    values: 1x70
  - series: up{job="gradvitals", instance="b"}
    values: 1 1 stale
  alert_rule_test:
  - eval_time: 1m
    alertname: GradvitalsShardMissing
    exp_alerts: []
  - eval_time: 6m
    alertname: GradvitalsShardMissing
    exp_alerts: []
  - eval_time: 7m
    alertname: GradvitalsShardMissing
    exp_alerts:
    - exp_labels:
        severity: critical
      exp_annotations:
        summary: A collector has gone from Prometheus's targets, so its runs are not being watched.
        runbook: Look for a pod that is pending or deleted. After a planned removal, silence this for an hour.
  - eval_time: 30m
    alertname: GradvitalsShardMissing
    exp_alerts:
    - exp_labels:
        severity: critical
      exp_annotations:
        summary: A collector has gone from Prometheus's targets, so its runs are not being watched.
        runbook: Look for a pod that is pending or deleted. After a planned removal, silence this for an hour.
  - eval_time: 70m
    alertname: GradvitalsShardMissing
    exp_alerts: []
- name: GradvitalsStoreFailing
  interval: 1m
  input_series:
  - series: gradvitals_store_last_error_timestamp_seconds{instance="i"}
    values: 0x19 1200 stale 0x20
  alert_rule_test:
  - eval_time: 19m
    alertname: GradvitalsStoreFailing
    exp_alerts: []
  - eval_time: 20m
    alertname: GradvitalsStoreFailing
    exp_alerts:
    - exp_labels:
        instance: i
        severity: warning
      exp_annotations:
        summary: The store of the collector i cannot be written, or was found damaged.
        runbook: 'The collector''s log says which. Free some of its disk: it goes on by itself. Do not restart it meanwhile.'
  - eval_time: 29m
    alertname: GradvitalsStoreFailing
    exp_alerts:
    - exp_labels:
        instance: i
        severity: warning
      exp_annotations:
        summary: The store of the collector i cannot be written, or was found damaged.
        runbook: 'The collector''s log says which. Free some of its disk: it goes on by itself. Do not restart it meanwhile.'
  - eval_time: 30m
    alertname: GradvitalsStoreFailing
    exp_alerts: []
- name: GradvitalsCollectorNearlyFull
  interval: 1m
  input_series:
  - series: gradvitals_connected_ranks{instance="i"}
    values: 90 91x6 0
  - series: gradvitals_connected_ranks_limit{instance="i"}
    values: 100x9
  alert_rule_test:
  - eval_time: 5m
    alertname: GradvitalsCollectorNearlyFull
    exp_alerts: []
  - eval_time: 6m
    alertname: GradvitalsCollectorNearlyFull
    exp_alerts:
    - exp_labels:
        instance: i
        severity: warning
      exp_annotations:
        summary: The collector i will soon refuse ranks.
        runbook: Raise its limit on open files, or add a shard.
  - eval_time: 8m
    alertname: GradvitalsCollectorNearlyFull
    exp_alerts: []
