"""From axes and layers to a Vega specification."""
