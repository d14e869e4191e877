"""The terminal: arguments in, results shown."""
