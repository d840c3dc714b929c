"""The daemon's HTTP surface: the API, access control, /metrics and the dashboard's routes."""
