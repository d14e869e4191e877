"""The local page: settings in, results shown."""
