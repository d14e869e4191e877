"""Users' files in, one checked table out."""
