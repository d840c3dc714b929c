"""The records that everything else shares: inputs, outputs, the calibrator artifact and the config."""
