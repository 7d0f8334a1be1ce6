groups:
  - name: toolsoak
    rules:
      - record: run:toolsoak_responses:rate5m
        expr: sum by (run) (rate(toolsoak_responses_total[5m]))

      - record: run:toolsoak_corrupt_per_judged:ratio_rate5m
        expr: |
          sum by (run) (rate(toolsoak_responses_total{outcome="corrupt"}[5m]))
          / (sum by (run) (rate(toolsoak_responses_total{outcome=~"clean|corrupt|mismatch"}[5m])) > 0)

      - record: run_concurrency:toolsoak_corrupt_per_judged:ratio
        expr: |
          sum by (run, concurrency) (toolsoak_responses_total{outcome="corrupt"})
          / (sum by (run, concurrency) (toolsoak_responses_total{outcome=~"clean|corrupt|mismatch"}) > 0)

      # Each run has its own series, so the first two alerts read the count itself. increase() would miss
      # what happened before the first scrape. They hold for 15 minutes after the process has ended.
      - alert: ToolsoakCorruptionSeen
        expr: sum by (run) (last_over_time(toolsoak_responses_total{outcome="corrupt"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has corrupt responses: {{ $value }}."

      - alert: ToolsoakCrossRequestLeak
        expr: sum by (run) (last_over_time(toolsoak_findings_total{symptom="foreign-text"}[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "In run {{ $labels.run }}, a response held another request's text."

      # Four minutes is under the default --timeout, whose errors count as progress. A master that died or froze
      # in a stage is stalled too. One that finished has left a target concurrency of 0.
      - alert: ToolsoakRunStalled
        expr: |
          time() - max by (run) (last_over_time(toolsoak_last_progress_timestamp_seconds[30m])) > 240
          and max by (run) (last_over_time(toolsoak_target_concurrency[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has had no response for over 4 minutes."

      - alert: ToolsoakGeneratorSaturated
        expr: max by (run) (toolsoak_worker_cpu_ratio) > 0.9
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: "A worker of run {{ $labels.run }} is out of CPU, so the level may not be held. Add workers."
