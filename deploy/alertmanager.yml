# These receivers send nothing until you give them a pagerduty_configs, slack_configs or the like.
route:
  receiver: tickets
  group_by: [alertname, model_version]
  routes:
    - matchers: ['severity="page"']
      receiver: pages

receivers:
  - name: pages
  - name: tickets
