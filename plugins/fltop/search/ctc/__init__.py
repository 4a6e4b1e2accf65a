"""The CTC beam search, with a lexicon, a language model and hotwords."""
