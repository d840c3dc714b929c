"""What the daemon's API and the commands that call it agree on."""

LOCAL_PREFIX = "/local/"
"""Paths under it are for commands on the daemon's own machine. Their bodies are MessagePack, which can hold bytes."""
WIRE_NAMES = {"start": "from", "end": "to"}
"""The parameters that go by another name in a request, since `from` is a keyword in Python."""
