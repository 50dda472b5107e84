"""Models in GGUF files. The `gguf` package is imported only when a file is opened."""
