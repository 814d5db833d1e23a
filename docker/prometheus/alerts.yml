# Every API host reports the whole service, so the rules take the max over instances.
# Only figleaf_http_* are per host, and are summed.
groups:
  - name: figleaf-service
    rules:
      - alert: FigleafApiDown
        expr: up{job="figleaf"} == 0 or absent(up{job="figleaf"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An API host does not respond.
          action: Read its log and restart it. Workers continue to process accepted uploads.

      - alert: FigleafDatabaseDown
        expr: figleaf_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An API host cannot reach the database, and accepts nothing.
          action: Restore the database; the API's log has the cause. Figleaf resumes automatically.

      - alert: FigleafBrokerDown
        expr: figleaf_broker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An API host cannot reach Redis.
          action: Restore Redis; `figleaf jobs status` gives the cause. Workers poll the database meanwhile, but receive no submit tasks.

      - alert: FigleafSubmitTasksWaiting
        expr: max(figleaf_submit_tasks{queue="figleaf.submit"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The figleaf.submit queue in Redis has not been empty for 10 minutes.
          action: Check that workers run and reach Redis, and search their log for "figleaf.submit was requeued". If they are busy, add workers.

      - alert: FigleafNoWorkers
        expr: max(figleaf_workers{state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready to claim jobs.
          action: Start one, or fix what `figleaf jobs status` reports. Uploads wait meanwhile.

      - alert: FigleafWorkersFailing
        expr: max(figleaf_workers{state="failing"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some workers cannot load the active models, lists or policies.
          action: Run `figleaf jobs status`, which gives the cause.

      - alert: FigleafRefusingRequests
        expr: >
          sum by (status) (rate(figleaf_http_requests_total{route=~"/v1/.*|none", status=~"429|5.."}[5m]))
          / scalar(sum(rate(figleaf_http_requests_total{route=~"/v1/.*|none"}[5m]))) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of requests have status {{ $labels.status }}.
          action: For 429, add workers. For 503, check the disk, the storage and the database. For 500, read the API's log.

      - alert: FigleafLiveBacklog
        expr: max(figleaf_backlog_age_seconds{lane="live"}) > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A live upload has waited more than two minutes.
          action: Add workers if they are busy. If they are idle, check the storage, and read their log.

      - alert: FigleafBackfillStalled
        expr: >
          (max(figleaf_backlog{lane="backfill"}) > 0 or max(figleaf_submit_tasks{queue="figleaf.backfill"}) > 0)
          and max(increase(figleaf_latency_seconds_count{lane="backfill"}[15m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The backfill makes no progress.
          action: Add workers if live uploads take all their time. Otherwise read the workers' log.

      - alert: FigleafWorkersDying
        expr: max(increase(figleaf_setbacks_total{cause="lease_expired"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or stalling while they hold jobs.
          action: Look for out-of-memory kills, and for "lease expired" in the workers' log, which names the images.

      - alert: FigleafErrorsToRetry
        expr: >
          max by (code) (increase(figleaf_errors_total{code=~"fetch_failed|fetch_timeout|internal_error|memory_limit|model_failed|no_temporary_folder|out_of_memory|time_limit|upload_missing|url_refused|worker_died"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Images failed with {{ $labels.code }}, an error that the file did not cause.
          action: See `figleaf jobs list`, fix the cause, and run `figleaf jobs retry --all` within a week.

      - alert: FigleafManyErrors
        expr: >
          max(increase(figleaf_verdicts_total{outcome="error"}[15m])) > 10
          and max(rate(figleaf_verdicts_total{outcome="error"}[15m]))
          / sum(max by (outcome) (rate(figleaf_verdicts_total[15m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of verdicts are errors.
          action: See the dashboard's errors by reason. A client may send files that are not images, or URLs that fail.

      - alert: FigleafWebhooksLate
        expr: max(figleaf_webhook_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A webhook has waited more than 15 minutes.
          action: Run `figleaf webhooks list --status pending` for the receiver's responses. Retries continue for a day.

      - alert: FigleafWebhooksFailed
        expr: max(figleaf_webhook_deliveries{status="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: The platform has missed verdicts.
          action: Fix the receiver, then run `figleaf webhooks resend --failed`.

  - name: figleaf-moderation
    interval: 1m
    rules:
      - alert: FigleafReviewWaiting
        expr: max(figleaf_review_age_seconds) > 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: An image has waited more than a day for a moderator.
          action: Work through /review, oldest first. If it never empties, see `figleaf evaluate --from-reviews`.

      - alert: FigleafScoreDrift
        expr: >
          abs(
            max by (score) (rate(figleaf_score_sum[1h])) / max by (score) (rate(figleaf_score_count[1h]))
            - max by (score) (rate(figleaf_score_sum[7d])) / max by (score) (rate(figleaf_score_count[7d]))
          ) > 0.1
          and max by (score) (increase(figleaf_score_count[1h])) > 200
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The mean of {{ $labels.score }} is more than 0.1 from its 7-day mean.
          action: Check whether the model changed or a backfill runs. If not, look at /review for a wave of abuse.

      - alert: FigleafReviewQueueGrowing
        expr: >
          max(figleaf_review_queue) > 1000
          and max(figleaf_review_queue) > 1.2 * max(figleaf_review_queue offset 6h)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: More than 1,000 images wait for a moderator, and the queue grew by a fifth in 6 hours.
          action: Add moderators, or try higher thresholds with `figleaf policies replay`.

      - alert: FigleafNoDecisions
        expr: >
          min_over_time(max(figleaf_review_queue)[12h:5m]) > 0
          and max(figleaf_review_queue offset 12h) > 0
          and sum(max by (action) (increase(figleaf_decisions_total[12h]))) == 0
        labels: {severity: warning}
        annotations:
          summary: Images have waited for 12 hours, and no moderator has decided any.
          action: Check that moderators can sign in at /review.

      - alert: FigleafManyReversals
        expr: >
          max by (decided) (increase(figleaf_reversals_total[1d])) > 10
          and max by (decided) (increase(figleaf_reversals_total[1d]))
          / max by (decided) (increase(figleaf_blocks_total[1d])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: The last day's reversals of {{ $labels.decided }} blocks exceed 10% of its new ones.
          action: See which rule is reversed in `figleaf transparency-report --since yesterday`.

      - alert: FigleafAppealWaiting
        expr: max(figleaf_complaint_age_seconds{kind="appeal"}) > 48 * 3600
        labels: {severity: warning}
        annotations:
          summary: An appeal has been open for more than two days.
          action: Open the appeals in /review. One may need a moderator other than the one who blocked, or an admin.

      - alert: FigleafImageHeld
        expr: max(figleaf_held_images) > max(min_over_time(figleaf_held_images[1h]))
        labels: {severity: critical}
        annotations:
          summary: A moderator escalated an image as possibly illegal within the last hour.
          action: Have an admin open /review/held, and follow your legal process.

      - alert: FigleafModelsChanged
        expr: >
          (max by (model) (figleaf_model_info) unless max by (model) (figleaf_model_info offset 30m)
            or max by (model) (figleaf_model_info offset 30m) unless max by (model) (figleaf_model_info))
          and on () count(figleaf_model_info) and on () count(figleaf_model_info offset 30m)
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} was activated or deactivated within the last 30 minutes."
          action: If that is unexpected, `figleaf audit` shows who changed a model or a category.
