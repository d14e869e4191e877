"""Any causal model that transformers builds, read from its modules. This imports PyTorch."""
