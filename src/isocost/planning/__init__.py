"""Decisions: what to train, which shape is cheapest, and how to launch it."""
