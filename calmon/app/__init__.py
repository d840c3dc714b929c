"""An open state folder, and the operations that the CLI and the API both call."""
