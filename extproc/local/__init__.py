"""`saltgate up`: the whole gateway on one host."""
