"""Results in, charts and pages out."""
