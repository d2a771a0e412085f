groups:
  - name: deltadeck
    rules:
      - alert: DeltaDeckUnprotected
        expr: >-
          max by (namespace, checkpoint) (deltadeck_resource_condition{type="Protected",
          status="False", reason!~"NoPods|Suspended"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.checkpoint }} is not being checkpointed"
          description: The Protected condition of the DeltaCheckpoint gives the cause.
      - alert: DeltaDeckStalled
        expr: >-
          max by (namespace, checkpoint) (deltadeck_resource_condition{type="Stalled",
          status="True"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.checkpoint }} keeps failing"
          description: Restarts bring no new checkpoint, or have been used up.
      - alert: DeltaDeckMergesFailing
        expr: max by (namespace, checkpoint) (deltadeck_resource_merge_failures) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Merges of {{ $labels.namespace }}/{{ $labels.checkpoint }} keep failing"
          description: Restores slow down and the store grows. The Merged condition gives the cause.
      - alert: DeltaDeckMergesBlocked
        expr: >-
          max by (namespace, checkpoint) (deltadeck_resource_condition{type="Merged",
          reason=~"MergeBlocked|SidecarUnreachable"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Merges of {{ $labels.namespace }}/{{ $labels.checkpoint }} do not start"
          description: Restores slow down and the store grows. The Merged condition gives the cause.
      - alert: DeltaDeckNotFinite
        expr: >-
          max by (namespace, checkpoint) (deltadeck_resource_condition{type="ServingCurrent",
          reason="NotFinite"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "The newest checkpoint of {{ $labels.namespace }}/{{ $labels.checkpoint }} holds a NaN or an infinity"
          description: The servers stay on an older checkpoint, if there is one. Roll the run back.
      - alert: DeltaDeckServingStale
        expr: >-
          max by (namespace, checkpoint) (deltadeck_resource_condition{type="ServingCurrent",
          reason="RefreshFailing"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A server of {{ $labels.namespace }}/{{ $labels.checkpoint }} cannot refresh"
          description: It answers from the checkpoint that it has. Its log gives the cause.
      - alert: DeltaDeckSlowsTraining
        expr: max by (namespace, checkpoint) (rate(deltadeck_stall_seconds_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Checkpoints take over 10% of the time of {{ $labels.namespace }}/{{ $labels.checkpoint }}"
          description: Raise spec.every, or set spec.sidecar.arena to status.neededArena if there is one.
      - alert: DeltaDeckOperatorDown
        expr: absent(deltadeck_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the DeltaDeck operator leads
          description: Running pods still checkpoint, but nothing is healed or merged.
