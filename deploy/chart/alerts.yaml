# Example alerts, as a Prometheus rule file. `metrics.alerts` installs them as a PrometheusRule.
groups:
  - name: evalguard
    rules:
      - alert: EvalguardJobUnguarded
        expr: evalguard_jobs{state="unguarded"} > 0
        labels: {severity: critical}
        annotations:
          summary: A selected pod on {{ $labels.instance }} runs unguarded. `evalguard status` there names it.
      - alert: EvalguardAgentDown
        expr: up{job="evalguard-metrics"} == 0 or evalguard_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: On {{ $labels.instance }}, guarded pods may have no DNS or gateway, and new ones are held.
      - alert: EvalguardJobTripped
        expr: increase(evalguard_trips_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} tripped its {{ $labels.budget }} budget.
      - alert: EvalguardManyDenials
        expr: increase(evalguard_denials_total[10m]) > 100
        labels: {severity: warning}
        annotations:
          summary: Jobs on {{ $labels.instance }} keep trying what their policies forbid.
      - alert: EvalguardEventsLost
        expr: increase(evalguard_lost_events_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Some attempts on {{ $labels.instance }} were counted, but not logged one by one.
