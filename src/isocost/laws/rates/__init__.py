"""The best learning rate and batch: from one sweep, and as laws in size and tokens."""
