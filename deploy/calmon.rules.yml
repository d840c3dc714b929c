# calmon raises the alerts about models itself. These notice when it cannot.
groups:
  - name: calmon
    rules:
      - alert: CalmonDown
        expr: up{job="calmon"} == 0 or absent(up{job="calmon"})
        for: 5m
        labels: { severity: page }
        annotations:
          summary: calmon cannot be scraped. Routers keep their last calibrator, but nothing watches the models.
      - alert: CalmonNotEvaluating
        expr: time() - calmon_last_evaluation_timestamp_seconds > 900
        for: 15m
        labels: { severity: page }
        annotations:
          summary: calmon's rules are not running. It is stuck, or far behind on Kafka; see `calmon status`.
      - alert: CalmonComponentFailing
        expr: calmon_component_up == 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: calmon's {{ $labels.component }} is failing; /readyz gives the cause.
      - alert: CalmonNotDelivering
        expr: calmon_outbox_oldest_seconds > 600
        for: 5m
        labels: { severity: page }
        annotations:
          summary: calmon's alerts are not reaching {{ $labels.receiver }}.
      - alert: CalmonNotificationRefused
        expr: increase(calmon_notifications_total{outcome="refused"}[1h]) > 0
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.receiver }} refused an alert from calmon; check it with `calmon test-alert`."
      - alert: CalmonFallingBehind
        expr: calmon_kafka_lag_offsets > 100000 and deriv(calmon_kafka_lag_offsets[15m]) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: calmon's lag on {{ $labels.topic }} keeps growing.
      - alert: CalmonConfigNotLoaded
        expr: calmon_config_reload_successful == 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: calmon refused its new config, and would not start with it.
