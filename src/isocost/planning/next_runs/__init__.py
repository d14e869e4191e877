"""Which further runs would most narrow a plan."""
