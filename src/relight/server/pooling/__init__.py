"""The routes of a pooling model: embeddings, classification, scores and reranking."""
