"""What each kind of result looks like. Each chart is defined here once."""
