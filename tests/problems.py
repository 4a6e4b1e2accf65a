"""Small random decoding problems whose words are made of letters, for each kind of search."""

import math
import pickle
from collections import defaultdict

import numpy as np

import fltop
from reference import (
    BackoffLM,
    ReferenceSearch,
    compute_hotword_bonus,
    compute_open_vocabulary_prior,
    list_segmentations,
)

TOKENS = {"letters": "- | a b", "pieces": "- ▁a ▁ b ab ▁b"}
SEARCHES = ["no LM", "lexicon", "open"]
WORDS = ["a", "b", "aa", "ab", "ba", "bb", "aab", "abb", "bab"]
NO_PRUNING = {
    "top_n": None,
    "relative_threshold": 0,
    "beam_threshold": math.inf,
    "strict_pruning": True,
}


class WordProblem:
    def __init__(self, seed, tokens, search, scratch_directory, log_add=False, has_hotwords=False):
        self.rng = rng = np.random.default_rng(seed)
        self.names, self.search = rng.permutation(TOKENS[tokens].split()).tolist(), search
        self.known_words = [
            word for word in rng.permutation(WORDS).tolist() if self.list_spellings(word)
        ][:4]
        self.lm = BackoffLM(rng, self.known_words, rng.integers(1, 4))
        self.weights = {"lm_weight": rng.choice([0, 0.6, 2]), "word_score": rng.normal()}
        self.options = {"log_add": log_add, "blank": "-"}
        if search != "no LM":
            self.options |= {"lm": self.lm.write(scratch_directory / "lm.arpa"), **self.weights}
        if search == "lexicon":
            self.options["lexicon"] = {
                word: self.list_spellings(word)[:2] for word in self.known_words
            }
        if search == "open":
            self.options |= {"lm_unit": "word", "unk_score": rng.normal(-1)}
        spellable_words = [word for word in WORDS[:7] if self.list_spellings(word)]
        phrases = [" ".join(rng.choice(spellable_words, rng.integers(1, 3))) for _ in range(4)]
        self.hotwords = {phrase: rng.normal(3, 4) for phrase in phrases * has_hotwords}

    def list_spellings(self, word):
        return list_segmentations(f"{word}|" if "|" in self.names else f"▁{word}", self.names)

    def make_emissions(self, length, std=2):
        return self.rng.normal(0, std, (length, len(self.names))).astype(np.float32)

    def make_decoder(self, **options):
        return fltop.Decoder(self.names, hotwords=self.hotwords, **self.options, **options)

    def make_exhaustive_decoder(self, **options):
        return self.make_decoder(beam_size=100_000, **NO_PRUNING | options)

    def run_brute_force(self, emissions, *pruning):
        """Return the score of every text. `pruning` is (top_n, relative_threshold)."""
        names, log_add = self.names, self.options["log_add"]
        token_layout = len(names), names.index("-"), names.index("|") if "|" in names else None
        boosted_words = {
            w for phrase, weight in self.hotwords.items() if weight > 0 for w in phrase.split()
        }
        if self.search == "lexicon":
            lexicon = {word: self.list_spellings(word) for word in boosted_words} | self.options[
                "lexicon"
            ]
            ids = {word: [map(names.index, s) for s in lexicon[word]] for word in lexicon}
            reference = ReferenceSearch(
                *token_layout, ids, self.lm, log_add=log_add, **self.weights
            )
            scores = {
                " ".join(w): s for w, s in reference.run_brute_force(emissions, *pruning).items()
            }
        else:
            reference, scores = (
                ReferenceSearch(*token_layout, log_add=log_add),
                defaultdict(lambda: -math.inf),
            )
            for tokens, score in reference.run_brute_force(emissions, *pruning).items():
                text = "".join(names[token] for token in tokens).replace("|", "▁")
                text = " ".join(text.replace("▁", " ").split())
                scores[text] = reference.merge_scores(scores[text], score)
        if self.search == "open":
            prior_options = {
                **self.weights,
                "unk_score": self.options["unk_score"],
                "exempt_words": boosted_words,
            }
            for text in scores:
                scores[text] += compute_open_vocabulary_prior(
                    text, self.lm, self.known_words, **prior_options
                )
        return {text: s + compute_hotword_bonus(text, self.hotwords) for text, s in scores.items()}


def score_sentences(lm, sentences, vocabulary=()):
    """Score `sentences` with a decoder: each word is one token, which the emissions force."""
    words = sorted({*vocabulary, *(word for sentence in sentences for word in sentence)})
    ids = {word: index for index, word in enumerate(words, 1)}
    names = ["<blk>", *(f"t{index}" for index in ids.values())]
    decoder = fltop.Decoder(names, lm, {word: [[names[ids[word]]]] for word in words})
    decoder = pickle.loads(pickle.dumps(decoder))
    frames = np.where(np.eye(len(names)), np.float32(0), -np.inf)
    batch = [frames[[t for word in sentence for t in (ids[word], 0)]] for sentence in sentences]
    return [hypotheses[0].score for hypotheses in decoder.decode_batch(batch)]
