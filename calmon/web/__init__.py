"""The daemon and its HTTP surface: the API, /metrics and the dashboard."""
