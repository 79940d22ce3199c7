"""The reading side: consumers of a program's logs, and the sweep that follows behind them."""
