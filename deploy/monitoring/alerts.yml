# These rules count requests only at the PD proxies (the front doors), because the DP proxies count
# the same requests again. The deployment `default` has no `deployment` label, and PromQL matches a
# missing label like any other value.
groups:
  - name: lockstep-availability
    rules:
      - alert: LockstepNotServing
        expr: absent(lockstep_serving{job="lockstep-pd"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No PD proxy can serve requests. Each proxy's /health gives the reason.

      # If nothing at all can be served, the alert above says so.
      - alert: LockstepDeploymentNotServing
        expr: |
          max by (deployment) (lockstep_deployment_serving{job="lockstep-pd"}) == 0
            unless on (deployment) lockstep_paused{job="lockstep-pd"} == 1
            and on () lockstep_serving{job="lockstep-pd"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'No PD proxy can serve the deployment {{ or $labels.deployment "default" }}. `lockstep status` gives the reason.'

      # A pause outlasts restarts, so only an operator ends it.
      - alert: LockstepPauseLasts
        expr: max by (deployment) (lockstep_paused{job="lockstep-pd"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The deployment {{ or $labels.deployment "default" }} has been paused for 15 min. POST /resume ends the pause, at all the front doors that share their state.'

      - alert: LockstepReloadRefused
        expr: max by (instance) (lockstep_reload_failed{job="lockstep-pd"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused its config file, and may not start again with it. `lockstep status` gives the reason."

      - alert: LockstepProxyUnreachable
        expr: up{job=~"lockstep-pd|lockstep-dp"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. The proxy is down, or it refuses Prometheus's key."

      - alert: LockstepErrors
        expr: |
          sum(rate(lockstep_requests_total{job="lockstep-pd", outcome="error"}[5m]))
            / sum(rate(lockstep_requests_total{job="lockstep-pd"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are failing, even after retries."

      - alert: LockstepOverloaded
        expr: |
          sum(rate(lockstep_requests_total{job="lockstep-pd", outcome="overloaded"}[5m]))
            / sum(rate(lockstep_requests_total{job="lockstep-pd"}[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429 because the proxy or the engines are overloaded."

  - name: lockstep-front-doors
    rules:
      - alert: LockstepStoreUnreachable
        expr: max by (instance) (lockstep_door_findings{job="lockstep-pd", kind="store"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its --shared-state. It serves within the limits, but refuses admin changes."

      # The others report a loss for ten minutes, or until that front door is back.
      - alert: LockstepDoorLost
        expr: max(lockstep_door_findings{job="lockstep-pd", kind="door_lost"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A front door fell silent without a goodbye. It has died, or has lost the store. `lockstep status` names it.

      # This one and the next wait long enough for a change to be rolled out.
      - alert: LockstepDoorsDiffer
        expr: max(lockstep_door_findings{job="lockstep-pd", kind="config"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The front doors have different settings. `lockstep status` names the doors and the settings.

      - alert: LockstepDoorsApart
        expr: max by (kind) (lockstep_door_findings{job="lockstep-pd", kind=~"cluster_key|release"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some front doors use one store, but share nothing, because they differ in their {{ $labels.kind }}."

      - alert: LockstepWorkerReplaced
        expr: sum by (instance) (increase(lockstep_worker_replacements_total{job="lockstep-pd"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} has died with its open requests, and was replaced. That proxy's log says how."

  - name: lockstep-usage
    rules:
      # A log that is well also has the lines of the last moment in memory, so this allows for 10 s
      # of requests.
      - alert: LockstepUsageLogStuck
        expr: |
          max by (instance) (lockstep_usage_log_unwritten_lines{job="lockstep-pd"})
            > 10 * sum by (instance) (rate(lockstep_requests_total{job="lockstep-pd"}[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not writing its usage log, and a restart would lose the lines that wait in memory. Its log gives the error."

      - alert: LockstepUsageLogDrops
        expr: sum by (instance) (increase(lockstep_usage_log_dropped_lines_total{job="lockstep-pd"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is dropping lines of its usage log, because too many wait to be written."

  - name: lockstep-members
    rules:
      # `max by` drops the `state` label, so the timer keeps running when an endpoint moves from one
      # of these states to another. Drained endpoints are left out, because a drain is deliberate.
      # The wait is long because a node is on standby while its model loads.
      - alert: LockstepMemberOut
        expr: |
          max by (deployment, role, member) (
            lockstep_member_state{job="lockstep-pd", state=~"starting|down|ejected|standby"}) == 1
            unless on (deployment) lockstep_paused{job="lockstep-pd"} == 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} member {{ $labels.member }} is getting no requests. `lockstep status` gives the reason."

      # A PD proxy reports a loss for ten minutes, or until the member is back.
      - alert: LockstepMemberLost
        expr: max by (deployment) (lockstep_findings{job="lockstep-pd", kind="lost"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'A member of the deployment {{ or $labels.deployment "default" }} stopped its heartbeats without a goodbye. `lockstep status` names it.'

      - alert: LockstepRankDown
        expr: |
          lockstep_member_state{job="lockstep-dp", state="down"} == 1
            unless on (instance) lockstep_paused{job="lockstep-dp"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.member }} of {{ $labels.instance }} is down. Unless the ranks are independent, its whole DP group gets no requests."

      - alert: LockstepGroupStuck
        expr: |
          lockstep_group_stuck{job="lockstep-dp"} == 1
            unless on (instance) lockstep_paused{job="lockstep-dp"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The DP group of {{ $labels.instance }} cannot take a step. That proxy's /health names the missing ranks."

      - alert: LockstepIdleRequestsFail
        expr: rate(lockstep_idle_failures_total{job="lockstep-dp"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The requests that make empty ranks step are failing on {{ $labels.instance }}, which delays its DP group."

  - name: lockstep-speed
    rules:
      - alert: LockstepSlowFirstToken
        expr: |
          histogram_quantile(0.99, sum by (le) (
            rate(lockstep_time_to_first_token_seconds_bucket{job="lockstep-pd", streamed="true"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 time to first token of streamed requests is over 10 s.

      # A long reply is in `decode` for all of its time, so that phase is allowed longer. The wait
      # lets the requests that a pause has aged move on after it.
      - alert: LockstepOldRequest
        expr: |
          max by (instance, deployment, phase) (
            lockstep_oldest_request_seconds{job="lockstep-pd", phase=~"queue|prefill|hand_off"} > 300
              or lockstep_oldest_request_seconds{job="lockstep-pd", phase="decode"} > 3600)
            unless on (deployment) lockstep_paused{job="lockstep-pd"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A request at {{ $labels.instance }} is {{ $value | humanizeDuration }} old, and is still in the phase {{ $labels.phase }}. `lockstep status` gives its id.'

      # Each endpoint's time per token (decoders) or per prompt (prefillers). `> 0` leaves out idle
      # endpoints, whose 0/0 would otherwise count towards the median.
      - record: member:lockstep_seconds_per_unit:rate5m
        expr: |
          sum by (deployment, role, member) (rate(lockstep_member_timed_seconds_total{job="lockstep-pd"}[5m]))
            / (sum by (deployment, role, member) (rate(lockstep_member_timed_units_total{job="lockstep-pd"}[5m])) > 0)

      # The factor is generous because the `barrier` policy deliberately sends long contexts to one
      # group, which makes that group slower.
      - alert: LockstepSlowMember
        expr: |
          member:lockstep_seconds_per_unit:rate5m
            > on (deployment, role) group_left
              3 * quantile by (deployment, role) (0.5, member:lockstep_seconds_per_unit:rate5m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} member {{ $labels.member }} takes over three times as long per prompt or token as the median of its role in its deployment."

      # Only these causes mean that a hand-off failed. With the other causes, such as a short
      # prompt, the PD proxy has the decoder prefill on purpose.
      - alert: LockstepHandOffFails
        expr: |
          sum by (deployment, cause) (rate(lockstep_local_prefills_total{
            job="lockstep-pd", cause=~"no_kv_params|no_callback|no_report"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV hand-offs are failing ({{ $labels.cause }}). Decoders may be computing prompts again. Check that --connector matches the engines' --kv-transfer-config."

      - alert: LockstepKvNotPulled
        expr: max by (deployment) (lockstep_findings{job="lockstep-pd", kind="kv_not_pulled"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A decoder of the deployment {{ or $labels.deployment "default" }} computes the prompts whose KV it should pull. `lockstep check` names it, and gives the cure.'

      - alert: LockstepKvExpires
        expr: sum(increase(lockstep_kv_expired_total{job="lockstep-pd"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An engine, the network or a PD proxy stalled for about as long as a KV lease. The PD proxy's log says which.

      - alert: LockstepProxyBusy
        expr: histogram_quantile(0.99, rate(lockstep_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, which delays every stream that it relays."
