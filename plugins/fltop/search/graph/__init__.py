"""The Viterbi search through a decoding graph, such as an HLG."""
