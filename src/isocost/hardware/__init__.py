"""GPUs and prices, layouts, step time, memory, serving and calibration."""
