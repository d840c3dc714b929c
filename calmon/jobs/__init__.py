"""The closed loop: rules, refit, gate, registry, retention, and the backtest and demo that drive them."""
