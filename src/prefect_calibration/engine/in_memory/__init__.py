"""`measure` and `backtest`: data that the caller holds, with nothing stored."""
