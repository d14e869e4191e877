"""The one description of a model: its sizes, parameters and FLOPs."""
