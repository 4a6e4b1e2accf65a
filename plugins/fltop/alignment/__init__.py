"""Times and confidence for the tokens and words of a path."""
