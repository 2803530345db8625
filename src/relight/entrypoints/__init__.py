"""`relight serve` under the module names that start vLLM's servers."""
