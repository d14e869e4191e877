"""Sets of runs: design, launch, resume, collect."""
