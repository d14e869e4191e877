"""Shapes trained side by side: which reaches a target loss for the least money, and why."""
