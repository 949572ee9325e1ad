"""Type inference: the shardings of one op's results, and the strategy behind them."""
