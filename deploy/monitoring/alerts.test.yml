# Run these tests with: promtool test rules alerts.test.yml
# Each case has series that must raise the alert, and similar series that must not.
rule_files: [alerts.yml]

tests:
  - name: one front door is enough, and a DP proxy is none
    interval: 1m
    input_series:
      - {series: 'lockstep_serving{job="lockstep-pd", instance="a"}', values: 0x10}
      - {series: 'lockstep_serving{job="lockstep-pd", instance="b"}', values: 1x4 0x5}
      - {series: 'lockstep_serving{job="lockstep-dp", instance="n"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: LockstepNotServing}
      - &not-serving
        eval_time: 7m
        alertname: LockstepNotServing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No PD proxy can serve requests. Each proxy's /health gives the reason."}

  - name: no front door at all
    interval: 1m
    alert_rule_test: [*not-serving]

  - name: a proxy that cannot be scraped
    interval: 1m
    input_series:
      - {series: 'up{job="lockstep-dp", instance="n"}', values: 0x5}
      - {series: 'up{job="lockstep-pd", instance="a"}', values: 1x5}
      - {series: 'up{job="other", instance="o"}', values: 0x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: LockstepProxyUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, job: lockstep-dp, instance: "n"}
            exp_annotations: {summary: "n cannot be scraped. The proxy is down, or it refuses Prometheus's key."}

  - name: shares of the front doors' requests
    interval: 1m
    input_series:
      - {series: 'lockstep_requests_total{job="lockstep-pd", outcome="ok"}', values: 0+50x30}
      - {series: 'lockstep_requests_total{job="lockstep-pd", outcome="client_error"}', values: 0+20x30}
      - {series: 'lockstep_requests_total{job="lockstep-pd", outcome="error"}', values: 0+1x10 20+10x19}
      - {series: 'lockstep_requests_total{job="lockstep-pd", outcome="overloaded"}', values: 0+1x10 30+20x19}
      - {series: 'lockstep_requests_total{job="lockstep-dp", outcome="error"}', values: 0+50x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: LockstepErrors}
      - {eval_time: 10m, alertname: LockstepOverloaded}
      - eval_time: 25m
        alertname: LockstepErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "10% of requests are failing, even after retries."}
      - eval_time: 25m
        alertname: LockstepOverloaded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "20% of requests get a 429 because the proxy or the engines are overloaded."}

  - name: a member that stays out in changing states, and one that was drained
    interval: 1m
    input_series:
      - series: lockstep_member_state{job="lockstep-pd", role="decode", member="m", state="ejected"}
        values: 1x10 stale
      - series: lockstep_member_state{job="lockstep-pd", role="decode", member="m", state="down"}
        values: _x11 1x15
      - series: lockstep_member_state{job="lockstep-pd", role="decode", member="d", state="drained"}
        values: 1x25
    alert_rule_test:
      - {eval_time: 19m, alertname: LockstepMemberOut}
      - eval_time: 21m
        alertname: LockstepMemberOut
        exp_alerts:
          - exp_labels: {severity: warning, role: decode, member: m}
            exp_annotations: {summary: "The decode member m is getting no requests. `lockstep status` gives the reason."}

  - name: a broken node, and a sound one
    interval: 1m
    input_series:
      - {series: 'lockstep_member_state{job="lockstep-dp", instance="bad", member="r", state="down"}', values: 1x15}
      - {series: 'lockstep_member_state{job="lockstep-dp", instance="good", member="r", state="up"}', values: 1x15}
      - {series: 'lockstep_group_stuck{job="lockstep-dp", instance="bad"}', values: 1x15}
      - {series: 'lockstep_group_stuck{job="lockstep-dp", instance="good"}', values: 0x15}
      - {series: 'lockstep_idle_failures_total{job="lockstep-dp", instance="bad"}', values: 0+60x15}
      - {series: 'lockstep_idle_failures_total{job="lockstep-dp", instance="good"}', values: 0+1x15}
    alert_rule_test:
      - eval_time: 3m
        alertname: LockstepRankDown
        exp_alerts:
          - exp_labels: {severity: warning, job: lockstep-dp, instance: bad, member: r, state: down}
            exp_annotations: {summary: "Rank r of bad is down. Unless the ranks are independent, its whole DP group gets no requests."}
      - eval_time: 3m
        alertname: LockstepGroupStuck
        exp_alerts:
          - exp_labels: {severity: critical, job: lockstep-dp, instance: bad}
            exp_annotations: {summary: "The DP group of bad cannot take a step. That proxy's /health names the missing ranks."}
      - eval_time: 15m
        alertname: LockstepIdleRequestsFail
        exp_alerts:
          - exp_labels: {severity: warning, job: lockstep-dp, instance: bad}
            exp_annotations: {summary: "The requests that make empty ranks step are failing on bad, which delays its DP group."}

  - name: slow first tokens, where whole replies may take long
    interval: 1m
    input_series:
      - series: lockstep_time_to_first_token_seconds_bucket{job="lockstep-pd", streamed="true", le="1"}
        values: 0+100x15 1590+90x14
      - series: lockstep_time_to_first_token_seconds_bucket{job="lockstep-pd", streamed="true", le="30"}
        values: 0+100x30
      - series: lockstep_time_to_first_token_seconds_bucket{job="lockstep-pd", streamed="true", le="+Inf"}
        values: 0+100x30
      - series: lockstep_time_to_first_token_seconds_bucket{job="lockstep-pd", streamed="false", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - {eval_time: 15m, alertname: LockstepSlowFirstToken}
      - eval_time: 30m
        alertname: LockstepSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The p99 time to first token of streamed requests is over 10 s."}

  - name: a slow decoder, beside idle ones, a larger model's, and a prefiller whose unit is a whole prompt
    interval: 1m
    input_series:
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="decode", member="a"}', values: 0+20x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="decode", member="a"}', values: 0+1000x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="decode", member="b"}', values: 0+70x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="decode", member="b"}', values: 0+1000x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="decode", member="slow"}', values: 0+300x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="decode", member="slow"}', values: 0+1000x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="decode", member="idle1"}', values: 0x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="decode", member="idle1"}', values: 0x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="decode", member="idle2"}', values: 0x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="decode", member="idle2"}', values: 0x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", role="prefill", member="p"}', values: 0+50x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", role="prefill", member="p"}', values: 0+10x20}
      - {series: 'lockstep_member_timed_seconds_total{job="lockstep-pd", deployment="big", role="decode", member="c"}', values: 0+900x20}
      - {series: 'lockstep_member_timed_units_total{job="lockstep-pd", deployment="big", role="decode", member="c"}', values: 0+1000x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: LockstepSlowMember
        exp_alerts:
          - exp_labels: {severity: warning, role: decode, member: slow}
            exp_annotations: {summary: "The decode member slow takes over three times as long per prompt or token as the median of its role in its deployment."}

  - name: local prefills by mistake, and by design
    interval: 1m
    input_series:
      - {series: 'lockstep_local_prefills_total{job="lockstep-pd", cause="no_kv_params"}', values: 0+5x15}
      - {series: 'lockstep_local_prefills_total{job="lockstep-pd", cause="short_prompt"}', values: 0+5x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: LockstepHandOffFails
        exp_alerts:
          - exp_labels: {severity: warning, cause: no_kv_params}
            exp_annotations: {summary: "KV hand-offs are failing (no_kv_params). Decoders may be computing prompts again. Check that --connector matches the engines' --kv-transfer-config."}

  - name: a lease that ran out
    interval: 1m
    input_series:
      - {series: 'lockstep_kv_expired_total{job="lockstep-pd"}', values: 0x5 1x20}
    alert_rule_test:
      - eval_time: 8m
        alertname: LockstepKvExpires
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An engine, the network or a PD proxy stalled for about as long as a KV lease. The PD proxy's log says which."}
      - eval_time: 20m
        alertname: LockstepKvExpires
        exp_alerts: []

  - name: a lagging event loop
    interval: 1m
    input_series:
      - {series: 'lockstep_event_loop_lag_seconds_bucket{instance="busy", le="0.01"}', values: 0+50x15}
      - {series: 'lockstep_event_loop_lag_seconds_bucket{instance="busy", le="1"}', values: 0+100x15}
      - {series: 'lockstep_event_loop_lag_seconds_bucket{instance="busy", le="+Inf"}', values: 0+100x15}
      - {series: 'lockstep_event_loop_lag_seconds_bucket{instance="calm", le="0.01"}', values: 0+100x15}
      - {series: 'lockstep_event_loop_lag_seconds_bucket{instance="calm", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: LockstepProxyBusy
        exp_alerts:
          - exp_labels: {severity: warning, instance: busy}
            exp_annotations: {summary: "busy is short of CPU, which delays every stream that it relays."}

  - name: a deployment that is out, beside one that is paused and one that a front door can serve
    interval: 1m
    input_series:
      - {series: 'lockstep_serving{job="lockstep-pd", instance="a"}', values: 1x5 0x5}
      - {series: 'lockstep_deployment_serving{job="lockstep-pd", instance="a"}', values: 0x10}
      - {series: 'lockstep_paused{job="lockstep-pd", instance="a"}', values: 0x10}
      - {series: 'lockstep_deployment_serving{job="lockstep-pd", instance="a", deployment="held"}', values: 0x10}
      - {series: 'lockstep_paused{job="lockstep-pd", instance="a", deployment="held"}', values: 1x10}
      - {series: 'lockstep_deployment_serving{job="lockstep-pd", instance="a", deployment="half"}', values: 1x5 0x5}
      - {series: 'lockstep_deployment_serving{job="lockstep-pd", instance="b", deployment="half"}', values: 0x10}
    alert_rule_test:
      - eval_time: 4m
        alertname: LockstepDeploymentNotServing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No PD proxy can serve the deployment default. `lockstep status` gives the reason."}
      - {eval_time: 9m, alertname: LockstepDeploymentNotServing}

  - name: a pause raises its own alert, and hides only its own deployment's members
    interval: 1m
    input_series:
      - {series: 'lockstep_paused{job="lockstep-pd", instance="a", deployment="held"}', values: 1x25 0x5}
      - {series: 'lockstep_paused{job="lockstep-pd", instance="b", deployment="held"}', values: 1x25 0x5}
      - {series: 'lockstep_paused{job="lockstep-pd", instance="a", deployment="live"}', values: 0x30}
      - {series: 'lockstep_member_state{job="lockstep-pd", deployment="held", role="decode", member="h", state="standby"}', values: 1x30}
      - {series: 'lockstep_member_state{job="lockstep-pd", deployment="live", role="decode", member="l", state="standby"}', values: 1x30}
      - {series: 'lockstep_paused{job="lockstep-dp", instance="h"}', values: 1x25 0x5}
      - {series: 'lockstep_paused{job="lockstep-dp", instance="l"}', values: 0x30}
      - {series: 'lockstep_member_state{job="lockstep-dp", instance="h", member="r", state="down"}', values: 1x30}
      - {series: 'lockstep_member_state{job="lockstep-dp", instance="l", member="r", state="down"}', values: 1x30}
      - {series: 'lockstep_group_stuck{job="lockstep-dp", instance="h"}', values: 1x25 0x5}
      - {series: 'lockstep_group_stuck{job="lockstep-dp", instance="l"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: LockstepPauseLasts}
      - eval_time: 24m
        alertname: LockstepPauseLasts
        exp_alerts:
          - exp_labels: {severity: warning, deployment: held}
            exp_annotations: {summary: "The deployment held has been paused for 15 min. POST /resume ends the pause, at all the front doors that share their state."}
      - eval_time: 24m
        alertname: LockstepMemberOut
        exp_alerts:
          - exp_labels: {severity: warning, deployment: live, role: decode, member: l}
            exp_annotations: {summary: "The decode member l is getting no requests. `lockstep status` gives the reason."}
      - {eval_time: 24m, alertname: LockstepGroupStuck}
      - eval_time: 24m
        alertname: LockstepRankDown
        exp_alerts:
          - &live-rank
            exp_labels: {severity: warning, job: lockstep-dp, instance: l, member: r, state: down}
            exp_annotations: {summary: "Rank r of l is down. Unless the ranks are independent, its whole DP group gets no requests."}
      - eval_time: 30m
        alertname: LockstepRankDown
        exp_alerts:
          - *live-rank
          - exp_labels: {severity: warning, job: lockstep-dp, instance: h, member: r, state: down}
            exp_annotations: {summary: "Rank r of h is down. Unless the ranks are independent, its whole DP group gets no requests."}

  - name: a reload that stays refused, and one that is mended
    interval: 1m
    input_series:
      - {series: 'lockstep_reload_failed{job="lockstep-pd", instance="a"}', values: 1x10}
      - {series: 'lockstep_reload_failed{job="lockstep-pd", instance="b"}', values: 1x3 0x6}
    alert_rule_test:
      - eval_time: 6m
        alertname: LockstepReloadRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a has refused its config file, and may not start again with it. `lockstep status` gives the reason."}

  - name: findings that last, one that passes, and one of another kind
    interval: 1m
    input_series:
      - {series: 'lockstep_findings{job="lockstep-pd", deployment="big", kind="kv_not_pulled"}', values: 1x10}
      - {series: 'lockstep_findings{job="lockstep-pd", deployment="big", kind="lost"}', values: 0x4 1 0x4}
      - {series: 'lockstep_findings{job="lockstep-pd", kind="kv_not_pulled"}', values: 0x10}
      - {series: 'lockstep_findings{job="lockstep-pd", kind="lost"}', values: 2x10}
      - {series: 'lockstep_findings{job="lockstep-pd", deployment="small", kind="version"}', values: 1x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: LockstepKvNotPulled
        exp_alerts:
          - exp_labels: {severity: warning, deployment: big}
            exp_annotations: {summary: "A decoder of the deployment big computes the prompts whose KV it should pull. `lockstep check` names it, and gives the cure."}
      - eval_time: 5m
        alertname: LockstepMemberLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A member of the deployment default stopped its heartbeats without a goodbye. `lockstep status` names it."}

  - name: a stuck hand-off, beside a long reply and requests that a pause holds or has frozen
    interval: 1m
    input_series:
      - {series: 'lockstep_oldest_request_seconds{job="lockstep-pd", instance="a", phase="hand_off"}', values: 0+60x15}
      - {series: 'lockstep_oldest_request_seconds{job="lockstep-pd", instance="a", deployment="long", phase="decode"}', values: 0+60x15}
      - {series: 'lockstep_oldest_request_seconds{job="lockstep-pd", instance="a", deployment="held", phase="paused"}', values: 4000+60x15}
      - {series: 'lockstep_oldest_request_seconds{job="lockstep-pd", instance="a", deployment="frozen", phase="decode"}', values: 4000+60x15}
      - {series: 'lockstep_paused{job="lockstep-pd", instance="a", deployment="frozen"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 10m, alertname: LockstepOldRequest}
      - eval_time: 12m
        alertname: LockstepOldRequest
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, phase: hand_off}
            exp_annotations: {summary: "A request at a is 12m 0s old, and is still in the phase hand_off. `lockstep status` gives its id."}

  - name: a usage log that piles up, one that is stuck without traffic, a busy one and a short outage
    interval: 1m
    input_series:
      - {series: 'lockstep_usage_log_unwritten_lines{job="lockstep-pd", instance="full"}', values: 0+600x10}
      - {series: 'lockstep_requests_total{job="lockstep-pd", instance="full", outcome="ok"}', values: 0+600x10}
      - {series: 'lockstep_usage_log_unwritten_lines{job="lockstep-pd", instance="quiet"}', values: 3x10}
      - {series: 'lockstep_requests_total{job="lockstep-pd", instance="quiet", outcome="ok"}', values: 3x10}
      - {series: 'lockstep_usage_log_unwritten_lines{job="lockstep-pd", instance="busy"}', values: 500x10}
      - {series: 'lockstep_requests_total{job="lockstep-pd", instance="busy", outcome="ok"}', values: 0+120000x10}
      - {series: 'lockstep_usage_log_unwritten_lines{job="lockstep-pd", instance="mended"}', values: 0+600x4 0x5}
      - {series: 'lockstep_requests_total{job="lockstep-pd", instance="mended", outcome="ok"}', values: 0+600x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: LockstepUsageLogStuck}
      - eval_time: 8m
        alertname: LockstepUsageLogStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations: {summary: "full is not writing its usage log, and a restart would lose the lines that wait in memory. Its log gives the error."}
          - exp_labels: {severity: warning, instance: quiet}
            exp_annotations: {summary: "quiet is not writing its usage log, and a restart would lose the lines that wait in memory. Its log gives the error."}

  - name: a usage log that drops lines for a while
    interval: 1m
    input_series:
      - {series: 'lockstep_usage_log_dropped_lines_total{job="lockstep-pd", instance="a"}', values: 0x3 40x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: LockstepUsageLogDrops}
      - eval_time: 5m
        alertname: LockstepUsageLogDrops
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a is dropping lines of its usage log, because too many wait to be written."}
      - {eval_time: 20m, alertname: LockstepUsageLogDrops}

  - name: one front door loses the store, and the others report it once
    interval: 1m
    input_series:
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="a", kind="store"}', values: 1x4 0x5}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="b", kind="store"}', values: 0x10}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="b", kind="door_lost"}', values: 1x4 0x5}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="c", kind="door_lost"}', values: 1x4 0x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: LockstepStoreUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a cannot reach its --shared-state. It serves within the limits, but refuses admin changes."}
      - eval_time: 3m
        alertname: LockstepDoorLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A front door fell silent without a goodbye. It has died, or has lost the store. `lockstep status` names it."}
      - {eval_time: 7m, alertname: LockstepStoreUnreachable}
      - {eval_time: 7m, alertname: LockstepDoorLost}

  - name: front doors that still differ after a rollout
    interval: 1m
    input_series:
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="a", kind="config"}', values: 1x20}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="b", kind="config"}', values: 1x20}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="a", kind="cluster_key"}', values: 1x20}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="a", kind="release"}', values: 1x12 0x8}
      - {series: 'lockstep_door_findings{job="lockstep-pd", instance="a", kind="unshared"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: LockstepDoorsDiffer}
      - {eval_time: 10m, alertname: LockstepDoorsApart}
      - eval_time: 18m
        alertname: LockstepDoorsDiffer
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The front doors have different settings. `lockstep status` names the doors and the settings."}
      - eval_time: 18m
        alertname: LockstepDoorsApart
        exp_alerts:
          - exp_labels: {severity: warning, kind: cluster_key}
            exp_annotations: {summary: "Some front doors use one store, but share nothing, because they differ in their cluster_key."}

  - name: a worker that was replaced, and a front door that was restarted
    interval: 1m
    input_series:
      - {series: 'lockstep_worker_replacements_total{job="lockstep-pd", instance="a"}', values: 0x2 1x20}
      - {series: 'lockstep_worker_replacements_total{job="lockstep-pd", instance="b"}', values: 3x2 0x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: LockstepWorkerReplaced
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "A worker of a has died with its open requests, and was replaced. That proxy's log says how."}
      - {eval_time: 15m, alertname: LockstepWorkerReplaced}
