"""Scaling laws: their forms, published values, fits, intervals and backtests."""
