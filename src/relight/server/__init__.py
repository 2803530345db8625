"""The HTTP server. Each protocol is a thin translation over `AsyncLLM.submit`."""
