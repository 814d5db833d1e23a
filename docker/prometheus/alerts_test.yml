# promtool test rules docker/prometheus/alerts_test.yml
# Each case queries all firing alerts, so it also verifies that no other alert fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a short restart does not alert, a long outage does
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'up{job="figleaf", instance="b"}', values: '1 0 0 1 1 0x10'}
    promql_expr_test:
      - eval_time: 3m
        expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafApiDown"}', value: 1}

  - name: no target at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: '1x10'}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafApiDown"}', value: 1}

  - name: one host loses the database
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_database_up{instance="a"}', values: '1x10'}
      - {series: 'figleaf_database_up{instance="b"}', values: '1x4 0x5'}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - eval_time: 7m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafDatabaseDown"}', value: 1}

  - name: submit tasks drain, accumulate, and then Redis is down
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_submit_tasks{queue="figleaf.submit"}', values: '50x7 0 1+1x20 stale'}
      - {series: 'figleaf_broker_up', values: '1x29 0x9'}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafSubmitTasksWaiting"}', value: 1}
      - eval_time: 35m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafBrokerDown"}', value: 1}

  - name: backfill tasks in Redis alert only when no backfill job completes
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_backlog{lane="backfill"}', values: '0x70'}
      - {series: 'figleaf_submit_tasks{queue="figleaf.backfill"}', values: '5000x70'}
      - {series: 'figleaf_latency_seconds_count{lane="backfill"}', values: '0+100x19 2000x50'}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - eval_time: 55m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafBackfillStalled"}', value: 1}

  - name: workers fail one by one
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_workers{state="ready"}', values: '2 2 1x9 0x9'}
      - {series: 'figleaf_workers{state="failing"}', values: '0 0 1x9 2x9'}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: []}
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafWorkersFailing"}', value: 1}
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafWorkersFailing"}', value: 1}
          - {labels: '{alertname="FigleafNoWorkers"}', value: 1}

  - name: a few rejected requests do not alert, many do
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_http_requests_total{route="/v1/images", instance="a", status="202"}', values: '0+100x40'}
      - {series: 'figleaf_http_requests_total{route="/v1/images", instance="b", status="202"}', values: '0+100x40'}
      - {series: 'figleaf_http_requests_total{route="/v1/images", instance="b", status="503"}', values: '0+8x19 200+50x20'}
      - {series: 'figleaf_http_requests_total{route="/v1/images", instance="b", status="422"}', values: '0+20x40'}
    promql_expr_test:
      - {eval_time: 18m, expr: *firing, exp_samples: []}
      - eval_time: 35m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafRefusingRequests"}', value: 1}

  - name: backfill age does not trigger the live backlog alert
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_backlog_age_seconds{lane="backfill"}', values: '9000+60x30'}
      - {series: 'figleaf_backlog_age_seconds{lane="live"}', values: '1x9 60+60x20'}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafLiveBacklog"}', value: 1}

  - name: a backfill progresses, stalls and ends
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_backlog{lane="backfill"}', values: '5000x59 0x9'}
      - {series: 'figleaf_latency_seconds_count{lane="backfill"}', values: '0+100x19 2000x50'}
    promql_expr_test:
      - {eval_time: 20m, expr: *firing, exp_samples: []}
      - eval_time: 55m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafBackfillStalled"}', value: 1}
      - {eval_time: 62m, expr: *firing, exp_samples: []}

  - name: one killed worker does not alert, repeated deaths do
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_setbacks_total{cause="lease_expired"}', values: '0 0 64x27 65+1x30'}
    promql_expr_test:
      - {eval_time: 17m, expr: *firing, exp_samples: []}
      - eval_time: 50m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafWorkersDying"}', value: 1}

  - name: only retryable errors trigger the retry alert
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_errors_total{code="corrupt"}', values: '0+1x90'}
      - {series: 'figleaf_errors_total{code="worker_died"}', values: '0x9 1x80'}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing, exp_samples: []}
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafErrorsToRetry"}', value: 1}
      - {eval_time: 80m, expr: *firing, exp_samples: []}

  - name: two hosts report the same verdicts, which count once
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_verdicts_total{instance="a", outcome="allow"}', values: '0+100x70'}
      - {series: 'figleaf_verdicts_total{instance="b", outcome="allow"}', values: '0+100x70'}
      - {series: 'figleaf_verdicts_total{instance="a", outcome="error"}', values: '0+4x29 124+8x40'}
      - {series: 'figleaf_verdicts_total{instance="b", outcome="error"}', values: '0+4x29 124+8x40'}
    promql_expr_test:
      - {eval_time: 29m, expr: *firing, exp_samples: []}
      - eval_time: 60m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafManyErrors"}', value: 1}

  - name: webhooks are late, and then fail
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_webhook_age_seconds', values: '0+60x29 0x9'}
      - {series: 'figleaf_webhook_deliveries{status="failed"}', values: '0x29 3x9'}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing, exp_samples: []}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafWebhooksLate"}', value: 1}
      - eval_time: 32m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafWebhooksFailed"}', value: 1}

  - name: a review waits for a day
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf", instance="a"}', values: '1x200'}
      - {series: 'figleaf_review_age_seconds{instance="a"}', values: '86100+60x20'}
      - {series: 'figleaf_review_age_seconds{instance="b"}', values: '86100+60x20'}
    promql_expr_test:
      - {eval_time: 3m, expr: *firing, exp_samples: []}
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafReviewWaiting"}', value: 1}

  - name: drift alerts for a score with many samples, not for one with few
    interval: 1m
    input_series:
      - {series: 'figleaf_score_count{score="sexual"}', values: '0+100x900'}
      - {series: 'figleaf_score_sum{score="sexual"}', values: '0+10x719 7240+40x180'}
      - {series: 'figleaf_score_count{score="gore"}', values: '0+1x900'}
      - {series: 'figleaf_score_sum{score="gore"}', values: '0x719 1+1x180'}
      - {series: 'up{job="figleaf"}', values: '1x900'}
    promql_expr_test:
      - {eval_time: 11h, expr: *firing, exp_samples: []}
      - eval_time: 14h30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafScoreDrift"}', value: 1}

  - name: a large queue alerts once it grows
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_review_queue', values: '2000x400 2000+10x200'}
    promql_expr_test:
      - {eval_time: 6h30m, expr: *firing, exp_samples: []}
      - eval_time: 9h
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafReviewQueueGrowing"}', value: 1}

  - name: a queue waits for 12 hours with no decision
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_review_queue', values: '5x900'}
      - {series: 'figleaf_decisions_total{action="allow"}', values: '0+1x60 60x840'}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: []}
      - {eval_time: 12h30m, expr: *firing, exp_samples: []}
      - eval_time: 13h30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafNoDecisions"}', value: 1}

  - name: reversals alert for the kind of block that has many
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_blocks_total{decided="automatic"}', values: '0+2x60'}
      - {series: 'figleaf_reversals_total{decided="automatic"}', values: '0+1x60'}
      - {series: 'figleaf_blocks_total{decided="human"}', values: '0+20x60'}
      - {series: 'figleaf_reversals_total{decided="human"}', values: '0+1x60'}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: []}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafManyReversals"}', value: 1}

  - name: an appeal waits for two days
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_complaint_age_seconds{kind="appeal"}', values: '172500+60x20'}
      - {series: 'figleaf_complaint_age_seconds{kind="report"}', values: '200000x20'}
    promql_expr_test:
      - {eval_time: 3m, expr: *firing, exp_samples: []}
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafAppealWaiting"}', value: 1}

  - name: a new hold alerts for an hour, and an old one does not
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_held_images', values: '3x10 4x100'}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing, exp_samples: []}
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafImageHeld"}', value: 1}
      - {eval_time: 80m, expr: *firing, exp_samples: []}

  - name: a change of models alerts for both, but not the first start or an outage
    interval: 1m
    input_series:
      - {series: 'up{job="figleaf"}', values: '1x900'}
      - {series: 'figleaf_model_info{model="a@1"}', values: '1x59 stale'}
      - {series: 'figleaf_model_info{model="a@2"}', values: '_x60 1x59 stale'}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - {eval_time: 50m, expr: *firing, exp_samples: []}
      - eval_time: 70m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="FigleafModelsChanged"}', value: 2}
      - {eval_time: 100m, expr: *firing, exp_samples: []}
      - {eval_time: 130m, expr: *firing, exp_samples: []}
