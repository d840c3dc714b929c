# These receivers send nothing until you give them a pagerduty_configs, slack_configs or the like.
route:
  receiver: tickets
  group_by: [alertname, model_version]
  routes:
    # One group, and so one page and one ticket, for each of calmon's incidents. Later rules are added to it.
    - matchers: ['incident_id!=""']
      group_by: [incident_id, model_version]
      routes:
        - matchers: ['severity="page"']
          receiver: pages
    # Prometheus's alerts on calmon itself belong to no incident.
    - matchers: ['severity="page"']
      receiver: pages

receivers:
  - name: pages
  - name: tickets
