"""The KV cache: which blocks each sequence holds, and the memory behind them."""
