"""Jobs over whole corpora: their utterances, audio, batches and outputs. See docs/corpus.md."""
