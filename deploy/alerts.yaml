# Prometheus's rules for servers that it scrapes under the job name `relight`. One lost engine is no alert, since its
# requests go on.
groups:
  - name: relight
    rules:
      - alert: RelightIsDown
        expr: up{job="relight"} == 0 or absent(up{job="relight"})
        for: 10m # A start takes a while.
        labels: {severity: critical}
        annotations:
          summary: "The server {{ $labels.instance }} does not answer."

      - alert: RelightHasNoEngine
        expr: relight:ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No engine serves on {{ $labels.instance }}. Its log has the cause."

      - alert: RelightRequestsFail
        expr: |
          sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[10m]))
            / sum without (finished_reason) (rate(vllm:request_success_total[10m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the outputs on {{ $labels.instance }} end with an error."

      - alert: RelightKeepsLosingEngines
        expr: increase(relight:restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost three or more engines in 15 minutes. /status has the crashes."

      - alert: RelightQuarantinedARequest
        expr: increase(relight:quarantined_requests_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A request on {{ $labels.instance }} kept crashing engines, and failed. The log has its id."

      - alert: RelightHasNoStandby
        # The second part leaves out servers that run with --no-standby.
        expr: relight:standbys_ready < relight:replicas_ready and max_over_time(relight:standbys_ready[1d]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An engine on {{ $labels.instance }} has no standby, so its next recovery will be a cold start."

      - alert: RelightRefusesRequests
        expr: rate(vllm:admission_rejections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away at its limit on {{ $labels.reason }}."

      - alert: RelightFirstTokensAreSlow
        # A batch's lines count here too, and they wait behind all other requests.
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[10m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, over 5% of the requests wait more than 10 s for their first token."
