"""From a law and a goal to the model to train."""
