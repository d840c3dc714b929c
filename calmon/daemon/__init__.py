"""The long-running process: its threads, its schedule and their supervision."""
