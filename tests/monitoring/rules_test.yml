rule_files: [../../grafana/prometheus/rules.yml]
evaluation_interval: 15s

tests:
  - name: corruption fires from the first corrupt response, and not for other outcomes
    interval: 1m
    input_series:
      - { series: 'toolsoak_responses_total{run="bad", outcome="corrupt"}', values: 0 0 1 1 }
      - { series: 'toolsoak_responses_total{run="good", outcome="corrupt"}', values: 0x3 }
      - { series: 'toolsoak_responses_total{run="good", outcome="mismatch"}', values: 0+5x3 }
    alert_rule_test:
      - { eval_time: 1m, alertname: ToolsoakCorruptionSeen }
      - eval_time: 2m
        alertname: ToolsoakCorruptionSeen
        exp_alerts: &corruption
          - exp_labels: { run: bad, severity: warning }
            exp_annotations: { summary: "Run bad has corrupt responses: 1." }

  - name: corruption in a run that was scraped only once fires, and then clears
    interval: 1m
    input_series:
      - { series: 'toolsoak_responses_total{run="bad", outcome="corrupt"}', values: 1 stale }
    alert_rule_test:
      - { eval_time: 10m, alertname: ToolsoakCorruptionSeen, exp_alerts: *corruption }
      - { eval_time: 16m, alertname: ToolsoakCorruptionSeen }

  - name: only another request's text is a leak
    interval: 1m
    input_series:
      - { series: 'toolsoak_findings_total{run="a", symptom="foreign-text"}', values: 0 0 1 stale }
      - { series: 'toolsoak_findings_total{run="b", symptom="garbage-tokens"}', values: 0 4 9 }
    alert_rule_test:
      - { eval_time: 1m, alertname: ToolsoakCrossRequestLeak }
      - eval_time: 5m
        alertname: ToolsoakCrossRequestLeak
        exp_alerts:
          - exp_labels: { run: a, severity: critical }
            exp_annotations: { summary: "In run a, a response held another request's text." }

  - name: a hung server and a dead master are stalls; a moving run and a finished one are not
    interval: 1m
    input_series:
      - { series: 'toolsoak_last_progress_timestamp_seconds{run="hung"}', values: 0 60x9 }
      - { series: 'toolsoak_target_concurrency{run="hung"}', values: 8x10 }
      - { series: 'toolsoak_last_progress_timestamp_seconds{run="dead"}', values: 0 60 stale }
      - { series: 'toolsoak_target_concurrency{run="dead"}', values: 8 8 stale }
      - { series: 'toolsoak_last_progress_timestamp_seconds{run="moving"}', values: 0+60x10 }
      - { series: 'toolsoak_target_concurrency{run="moving"}', values: 8x10 }
      - { series: 'toolsoak_last_progress_timestamp_seconds{run="finished"}', values: 0 60 stale }
      - { series: 'toolsoak_target_concurrency{run="finished"}', values: 8 0 stale }
    alert_rule_test:
      - { eval_time: 4m30s, alertname: ToolsoakRunStalled }
      - eval_time: 6m
        alertname: ToolsoakRunStalled
        exp_alerts:
          - exp_labels: { run: hung, severity: warning }
            exp_annotations: { summary: Run hung has had no response for over 4 minutes. }
          - exp_labels: { run: dead, severity: warning }
            exp_annotations: { summary: Run dead has had no response for over 4 minutes. }

  - name: one saturated worker fires, a spike does not
    interval: 15s
    input_series:
      - { series: 'toolsoak_worker_cpu_ratio{run="a", worker="1"}', values: 0.2x8 }
      - { series: 'toolsoak_worker_cpu_ratio{run="a", worker="2"}', values: 0.5 0.99 0.5 0.5 0.95x4 }
    alert_rule_test:
      - { eval_time: 15s, alertname: ToolsoakGeneratorSaturated }
      - eval_time: 90s
        alertname: ToolsoakGeneratorSaturated
        exp_alerts:
          - exp_labels: { run: a, severity: warning }
            exp_annotations:
              summary: A worker of run a is out of CPU, so the level may not be held. Add workers.

  - name: rates leave errors out, and a level with nothing judged has none
    interval: 1m
    input_series:
      - { series: 'toolsoak_responses_total{run="a", concurrency="8", outcome="corrupt"}', values: 0+60x10 }
      - { series: 'toolsoak_responses_total{run="a", concurrency="8", outcome="clean"}', values: 0+120x10 }
      - { series: 'toolsoak_responses_total{run="a", concurrency="8", outcome="mismatch"}', values: 0+60x10 }
      - { series: 'toolsoak_responses_total{run="a", concurrency="8", outcome="error"}', values: 0+240x10 }
      - { series: 'toolsoak_responses_total{run="a", concurrency="64", outcome="corrupt"}', values: 0x10 }
    promql_expr_test:
      - expr: round(run:toolsoak_responses:rate5m)
        eval_time: 10m
        exp_samples: [{ labels: '{run="a"}', value: 8 }]
      - expr: round(100 * run:toolsoak_corrupt_per_judged:ratio_rate5m)
        eval_time: 10m
        exp_samples: [{ labels: '{run="a"}', value: 25 }]
      - expr: 100 * run_concurrency:toolsoak_corrupt_per_judged:ratio
        eval_time: 10m
        exp_samples: [{ labels: '{run="a", concurrency="8"}', value: 25 }]
