"""Mapping tokens to words: token sets, lexicons, hotwords and the vocabulary of an LM."""
