"""The specification: pruning and the searches in plain, slow Python."""

import itertools
import math
from collections import defaultdict

import numpy as np

from fltop.search.ctc.model import UNKNOWN_LETTER_LOG10


def select_survivors(frame, top_n, relative_threshold):
    """Return the tokens that FLToP keeps in `frame`, best first. Blank is like any other token."""
    frame = np.asarray(frame, np.float32)
    ranked = sorted(range(len(frame)), key=lambda token: -frame[token])[:top_n]
    if relative_threshold == 1:
        return ranked[:1]
    best = frame[ranked[0]]
    cutoff = best + np.float32(math.log(relative_threshold) if relative_threshold else -math.inf)
    return [token for token in ranked if frame[token] > cutoff or frame[token] == best]


def prune_frames(emissions, top_n, relative_threshold, blank):
    """Return each frame as (blank score, best score, [(token, score), ...])."""
    return [
        (
            float(frame[blank]),
            float(frame.max()),
            [
                (token, float(frame[token]))
                for token in select_survivors(frame, top_n, relative_threshold)
                if token != blank
            ],
        )
        for frame in np.asarray(emissions, np.float32)
    ]


def list_sparse_frames(sparse):
    """Convert `SparseFrames` to the format of `prune_frames`, with one list for each utterance."""
    return [
        [
            (blank, best, sparse.survivors[first : first + count].tolist())
            for first, count, blank, best in sparse.frames[start:stop].tolist()
        ]
        for start, stop in sparse.spans
    ]


def collapse_alignment(alignment, blank):
    return tuple(token for token, _ in itertools.groupby(alignment) if token != blank)


def find_token_runs(alignment, blank):
    """Return the tokens of `alignment` as (token, first frame, last frame + 1)."""
    groups = itertools.groupby(range(len(alignment)), alignment.__getitem__)
    runs = [(token, list(frames)) for token, frames in groups]
    return [(token, frames[0], frames[-1] + 1) for token, frames in runs if token != blank]


def find_word_spans(runs, texts):
    """Return each word's (start, end). `texts[token]` starts with a space if it starts a word."""
    spans, is_in_word = [], False
    for token, start, end in runs:
        is_in_word &= not texts[token].startswith(" ")
        if texts[token].strip():
            spans.append((spans.pop()[0] if is_in_word else start, end))
            is_in_word = True
    return spans


class DefaultPolicy:
    """How wide both searches are by default, and which tokens they try. Scores are in nats.

    `is_small` means a lexicon of under 10,000 words, or a graph with fewer arcs than that.
    """

    def __init__(self, blank, pruning, lm_weight, word_score, is_exhaustive, is_small, min_size):
        self.blank, self.pruning, self.log_threshold = blank, pruning, math.log(pruning[1])
        self.lm_weight, self.min_size = max(abs(lm_weight), 1), 150 if is_small else min_size
        self.is_exhaustive, self.is_small, self.is_graph = is_exhaustive, is_small, False
        self.threshold = 10 + 3 * self.lm_weight + abs(word_score)
        self.dominance_margin = max(-self.log_threshold, 4, 3 * self.lm_weight)
        self.effective_threshold, self.mean_effective_threshold = math.inf, 10
        self.ambiguity, self.window, self.last_best_token = 0.4, 32, blank
        self.lag, self.recovery_margin = 0, 0

    def list_tokens(self, frame, cutoff=math.inf):
        """Return the non-blank tokens to try: the survivors, and the pruned ones above `cutoff`."""
        if self.is_exhaustive:
            cutoff = -math.inf
        elif self.recovery_margin:
            cutoff = min(cutoff, frame.max() + self.log_threshold - self.recovery_margin)
        tokens = {*select_survivors(frame, *self.pruning), *np.flatnonzero(frame > cutoff).tolist()}
        return tokens - {self.blank}

    def compute_restore_cutoff(self, frame, score_gap):
        """`score_gap` is how far the best candidate is below the best hypothesis plus the frame's
        best token. Return it, or 0 if it is negligible, and the cutoff for `list_tokens`."""
        score_gap *= score_gap > 4
        depth = score_gap + 2 * self.lm_weight * self.ambiguity
        cutoff = frame.max() - depth + self.log_threshold if depth > 2 else math.inf
        if self.is_small and frame[self.blank] - 4 < frame.max() + self.log_threshold:
            cutoff = min(cutoff, frame[self.blank] - 4)
        return score_gap, cutoff

    def compute_cutoff(self, scores):
        """Return the lowest of the candidates' `scores` that stays in the beam."""
        scores = sorted(scores, reverse=True)
        increase = 1.5 * (self.ambiguity * self.mean_effective_threshold) ** 3
        size = int(min(self.min_size + increase, 1000))
        if self.is_exhaustive or (self.is_graph and self.lag > 4):
            within_threshold = sum(score >= scores[0] - self.threshold for score in scores)
            size = max(min(within_threshold, size), int(min(30 + increase + 3 * self.lag, 1000)))
            cutoff = scores[size - 1] if len(scores) > size else -math.inf
        else:
            threshold = min(self.threshold, self.effective_threshold + 1) + self.recovery_margin
            cutoff = scores[0] - threshold
            if len(scores) > size and scores[size] >= cutoff:
                cutoff = scores[size - 1]
                change = min(scores[0] - cutoff, 20) - self.mean_effective_threshold
                self.mean_effective_threshold += change / 32
        self.effective_threshold = scores[0] - cutoff
        return cutoff

    def finish_step(self, frame, tokens, best_score_gain, hypothesis_count):
        """`tokens` were tried in the step, and the best score changed by `best_score_gain`."""
        self.lag = min(max(self.lag + frame.max() - best_score_gain - self.lm_weight, 0), 1000)
        self.recovery_margin = 7 * (self.lag > 4 and hypothesis_count < 30)
        best_token = int(frame.argmax())
        competitor_count = sum(frame[token] > frame.max() - 4 for token in tokens) - 1
        if best_token in (self.blank, self.last_best_token) or competitor_count >= 6:
            competitor_count = 0
        self.ambiguity += (competitor_count - self.ambiguity) / self.window
        self.last_best_token, self.window = best_token, min(self.window + 1, 256)


class ReferenceSearch:
    """The CTC search. `lexicon` maps words to spellings in token ids.

    `lm(words, is_complete)` scores a sentence, its prefix, or for None one word without context.
    """

    def __init__(self, vocab_size, blank, separator=None, lexicon=None, lm=None, **options):
        self.blank, self.separator = blank, separator
        self.lm = lm or (lambda words, is_complete: 0.0)
        self.lm_weight = options.get("lm_weight", 1.0)
        self.sil_score = options.get("sil_score", 0.0)
        self.word_score = options.get("word_score", 0.0) if lexicon else 0.0
        self.unk_score = options.get("unk_score", -math.inf)
        self.merge_scores = np.logaddexp if options.get("log_add") else max
        self.skips_silence = bool(lexicon) and separator is not None
        self.lexicon = lexicon or {t: [[t]] for t in range(vocab_size) if t != blank}
        self.spellings = {(w, tuple(s)) for w, spellings in self.lexicon.items() for s in spellings}
        self._priors, self.lookaheads, self.endings = {}, {(): 0.0}, defaultdict(list)
        for word, spelling in self.spellings:
            self.endings[spelling].append(word)
            unigram = self.lm_weight * self.lm((word,), None)
            for prefix in (spelling[:end] for end in range(1, len(spelling))):
                self.lookaheads[prefix] = max(self.lookaheads.get(prefix, -math.inf), unigram)

    def score_tokens(self, frame, top_n, relative_threshold):
        """Return the score, with `sil_score`, of blank and of each survivor of `frame`."""
        tokens = {self.blank, *select_survivors(frame, top_n, relative_threshold)}
        return {t: float(frame[t]) + self.sil_score * (t == self.separator) for t in tokens}

    def compute_prior(self, words, is_complete=True):
        """Return the weighted LM score plus the word bonuses."""
        if (words, is_complete) not in self._priors:
            bonuses = sum(self.unk_score if word == "<unk>" else self.word_score for word in words)
            self._priors[words, is_complete] = (
                self.lm_weight * self.lm(words, is_complete) + bonuses
            )
        return self._priors[words, is_complete]

    def parse_words(self, tokens):
        """Yield every word sequence that `tokens` spell. The last word may lack its separator."""
        if not tokens:
            yield ()
            return
        if self.skips_silence and tokens[0] == self.separator:
            yield from self.parse_words(tokens[1:])
        for word, spelling in self.spellings:
            if tokens[: len(spelling)] == spelling:
                yield from ((word, *rest) for rest in self.parse_words(tokens[len(spelling) :]))
            elif (*tokens, self.separator) == spelling:
                yield (word,)

    def run_brute_force(self, emissions, top_n=None, relative_threshold=0):
        """Return the score of every transcript, by enumerating every alignment."""
        frames = [self.score_tokens(frame, top_n, relative_threshold) for frame in emissions]
        token_scores, word_scores = defaultdict(lambda: -math.inf), defaultdict(lambda: -math.inf)
        for alignment in itertools.product(*frames):
            tokens = collapse_alignment(alignment, self.blank)
            score = sum(map(dict.get, frames, alignment))
            token_scores[tokens] = self.merge_scores(token_scores[tokens], score)
        for tokens, score in token_scores.items():
            for words in self.parse_words(tokens):
                word_scores[words] = self.merge_scores(word_scores[words], score)
        return {words: score + self.compute_prior(words) for words, score in word_scores.items()}

    def list_successors(self, state, token):
        """A state is (words, tokens of the unfinished word, last token)."""
        words, prefix, last_token = state
        if token in (self.blank, last_token):
            return [(words, prefix, token)]
        extended = (*prefix, token)
        successors = [((*words, word), (), token) for word in self.endings[extended]]
        successors += [(words, extended, token)] * (extended in self.lookaheads)
        is_silence = self.skips_silence and extended == (self.separator,)
        return successors + [(words, (), token)] * is_silence

    def compute_estimate(self, state):
        """Return what ranks `state` in the beam, in addition to its acoustic score."""
        return self.compute_prior(state[0], False) + self.lookaheads[state[1]]

    def extend_states(self, transitions, get_lm_state):
        """Return the ranking score of each successor. A transition is (state, token, that score
        plus the token's). States merge if their words have equal `get_lm_state(words)`."""
        candidates = defaultdict(lambda: -math.inf)
        for source, token, score in transitions:
            for state in self.list_successors(source, token):
                change = self.compute_estimate(state) - self.compute_estimate(source)
                candidates[state] = self.merge_scores(candidates[state], score + change)
        ranked = sorted(candidates, key=candidates.get)
        winners = {(get_lm_state(state[0]), *state[1:]): state for state in ranked}
        return {state: candidates[state] for state in winners.values()}

    def score_transcripts(self, beam):
        """Return the score of each transcript with which a state of `beam` can end."""
        scores = defaultdict(lambda: -math.inf)
        for state, score in beam.items():
            words, prefix, _ = state
            last_words = self.endings[(*prefix, self.separator)]
            for ending in [(word,) for word in last_words] if prefix else [()]:
                acoustic_score = score - self.compute_estimate(state)
                scores[words + ending] = self.merge_scores(scores[words + ending], acoustic_score)
        return {words: score + self.compute_prior(words) for words, score in scores.items()}

    def run_beam_search(self, emissions, beam_size, threshold, pruning, get_lm_state=tuple):
        """Search with a fixed beam, and with `pruning`, (top_n, relative_threshold), as the paper
        has it. The best state between words always stays. Return `score_transcripts`."""
        beam = {((), (), self.blank): 0.0}
        for frame in emissions:
            token_scores = self.score_tokens(frame, *pruning).items()
            candidates = self.extend_states(
                [(s, token, beam[s] + score) for s in beam for token, score in token_scores],
                get_lm_state,
            )
            ranked = sorted(candidates, key=candidates.get, reverse=True)
            cutoff = candidates[ranked[0]] - threshold
            kept = [state for state in ranked[:beam_size] if candidates[state] >= cutoff]
            beam = {s: candidates[s] for s in [*kept, next(s for s in ranked if not s[1])]}
        return self.score_transcripts(beam)

    def run_default_search(self, emissions, pruning, get_lm_state, is_small):
        """Search under `DefaultPolicy`, through a lexicon. Set each frame's `hypothesis_counts`."""
        # The trie has a node for each prefix, and four that it reserves. Silence is an ending too.
        prefixes = {s[:end] for _, s in self.spellings for end in range(len(s) + 1)}
        node_count = len(prefixes) + self.skips_silence + 4
        is_exhaustive = 1 + (len(self.spellings) + self.skips_silence) / node_count <= 1.2
        policy = DefaultPolicy(
            self.blank, pruning, self.lm_weight, self.word_score, is_exhaustive, is_small, 30
        )
        beam, is_after_blank, self.hypothesis_counts = {((), (), self.blank): 0.0}, False, []
        for frame in emissions.astype(np.float64):
            if not policy.list_tokens(frame):  # Without a step, no states merge.
                beam, is_after_blank = {s: beam[s] + frame[self.blank] for s in beam}, True
            else:
                sources = [((*s[:2], self.blank) if is_after_blank else s, beam[s]) for s in beam]
                beam, is_after_blank = self._run_step(policy, sources, frame, get_lm_state), False
            self.hypothesis_counts.append(len(beam))
        return self.score_transcripts(beam)

    def _run_step(self, policy, sources, frame, get_lm_state):
        """`sources` lists (state, ranking score). Return the next beam."""

        def list_transitions(tokens, min_score=-math.inf):
            return [
                (state, token, score + frame[token] + self.sil_score * (token == self.separator))
                for state, score in sources
                for token in tokens
                if score + frame[token] >= min_score
            ]

        best_score, survivors = max(score for _, score in sources), policy.list_tokens(frame)
        transitions = list_transitions(survivors)
        scores = self.extend_states(transitions, get_lm_state).values()
        gain = max([frame[self.blank], *(score - best_score for score in scores)])
        score_gap, token_cutoff = policy.compute_restore_cutoff(frame, frame.max() - gain)
        tokens = policy.list_tokens(frame, token_cutoff)
        min_score = best_score - score_gap + token_cutoff - 2
        transitions += list_transitions(tokens - survivors, min_score)

        # Blank is pruned like any other token, but some hypothesis must remain between words.
        blank_cutoff = min(frame.max() - score_gap - policy.dominance_margin, token_cutoff)
        blank_transitions = list_transitions([self.blank])
        if policy.is_exhaustive or frame[self.blank] >= blank_cutoff:
            transitions += blank_transitions
        elif all(state[1] for state in self.extend_states(transitions, get_lm_state)):
            at_root = [transition for transition in blank_transitions if not transition[0][1]]
            transitions.append(max(at_root, key=lambda transition: transition[2]))

        candidates = self.extend_states(transitions, get_lm_state)
        cutoff = policy.compute_cutoff(candidates.values())
        beam = {state: score for state, score in candidates.items() if score >= cutoff}
        if len(sources) >= 5 and not policy.is_exhaustive:
            # Only the LM could reverse the order of states that differ just in their words.
            best_scores = {s[1:]: beam[s] for s in sorted(beam, key=beam.get)}
            margin = policy.dominance_margin
            beam = {s: beam[s] for s in beam if beam[s] >= best_scores[s[1:]] - margin}
        best_at_root = max((state for state in candidates if not state[1]), key=candidates.get)
        beam[best_at_root] = candidates[best_at_root]
        policy.finish_step(frame, tokens, max(beam.values()) - best_score, len(beam))
        return beam


def extend_paths(arcs, beam, label_scores):
    """`beam` maps states to (score, arc indices). Return the same after one of the `arcs`."""
    paths = {}
    for index, (source, target, label, score) in enumerate(arcs):
        if source in beam and label in label_scores:
            path = beam[source][0] + score + label_scores[label], [*beam[source][1], index]
            paths[target] = max(paths.get(target, path), path)
    return paths


def find_viterbi_path(arcs, emissions, beam_size=None, threshold=math.inf):
    """Return (score, arc indices) of the best path through (source, target, label, score) `arcs`.

    A path starts in state 0, takes an arc for each frame, and ends with one labeled -1. The best
    state with such an arc is retained in addition to the beam. Return None if no path is complete.
    """
    final_states, beam = {source for source, _, label, _ in arcs if label == -1}, {0: (0.0, [])}
    for frame in emissions:
        paths = extend_paths(arcs, beam, dict(enumerate(frame.tolist())))
        ranked = sorted(paths, key=paths.get, reverse=True)
        kept = [s for s in ranked[:beam_size] if paths[s][0] >= paths[ranked[0]][0] - threshold]
        beam = {s: paths[s] for s in kept + [s for s in ranked if s in final_states][:1]}
    return max(extend_paths(arcs, beam, {-1: 0.0}).values(), default=None)


def find_default_viterbi_path(arcs, emissions, pruning):
    """`find_viterbi_path` under `DefaultPolicy`, for a graph without free blank loops."""
    final_states, beam = {source for source, _, label, _ in arcs if label == -1}, {0: (0.0, [])}
    forward_arc_count = sum(label != 0 and source != target for source, target, label, _ in arcs)
    has_low_fan_out = forward_arc_count / (1 + max(max(arc[:2]) for arc in arcs)) <= 1.5
    policy = DefaultPolicy(0, pruning, 1, 0, has_low_fan_out, len(arcs) < 10_000, 150)
    policy.is_graph = True
    for frame in emissions.astype(np.float64):
        policy.is_exhaustive = has_low_fan_out or not final_states & beam.keys()
        best_score, tokens = max(beam.values())[0], policy.list_tokens(frame)
        if policy.is_exhaustive:  # It reads only the tokens that some arc has.
            labels = {label for source, _, label, _ in arcs if source in beam}
            tokens &= labels | set(select_survivors(frame, *pruning))
        else:
            paths = extend_paths(arcs, beam, {label: frame[label] for label in {0, *tokens}})
            score_gap = best_score + frame.max() - max(paths.values(), default=[-math.inf])[0]
            tokens = policy.list_tokens(frame, policy.compute_restore_cutoff(frame, score_gap)[1])
        paths = extend_paths(arcs, beam, {label: frame[label] for label in {0, *tokens}})
        cutoff = policy.compute_cutoff(score for score, _ in paths.values())
        best_final = sorted(final_states & paths.keys(), key=paths.get)[-1:]
        beam = {s: paths[s] for s in paths if paths[s][0] >= cutoff or s in best_final}
        policy.finish_step(frame, tokens, max(beam.values())[0] - best_score, len(beam))
    return max(extend_paths(arcs, beam, {-1: 0.0}).values(), default=None)


def compute_hotword_bonus(text, hotwords):
    """Sum each hotword's weight over its occurrences in `text` as whole words."""
    words = text.split()
    return sum(
        weight
        for phrase, weight in hotwords.items()
        for start in range(len(words))
        if words[start : start + len(phrase.split())] == phrase.split()
    )


def list_segmentations(text, pieces):
    """Return every sequence of `pieces` whose concatenation is `text`."""
    if not text:
        return [[]]
    prefixes = [piece for piece in pieces if text.startswith(piece)]
    return [[p, *rest] for p in prefixes for rest in list_segmentations(text[len(p) :], pieces)]


def compute_open_vocabulary_prior(
    text, lm, known_words, lm_weight, word_score, unk_score, exempt_words=()
):
    """Return the score that a word LM adds to `text`. `exempt_words` have no unknown-word penalty.

    An unknown word may continue across spaces, and the best grouping of the words counts.
    """
    letter_score = max(lm_weight, 0) * UNKNOWN_LETTER_LOG10
    space_score = max(2 * letter_score, -2)

    def compute_bonus(first, *rest):
        if first in known_words:
            return -math.inf if rest else word_score
        known_length = max(
            length
            for length in range(len(first) + 1)
            if any(word.startswith(first[:length]) for word in known_words)
        )
        unknown_length = len("".join([first, *rest])) - known_length
        return unk_score + letter_score * unknown_length + space_score * len(rest)

    def group_words(words):
        for end in range(1, len(words) + 1):
            yield from ([words[:end], *rest] for rest in group_words(words[end:]))
        yield from [[]] * (not words)

    words = text.split()
    return sum(word_score - compute_bonus(word) for word in words if word in exempt_words) + max(
        lm_weight * lm([group[0] for group in groups]) + sum(compute_bonus(*g) for g in groups)
        for groups in group_words(words)
    )


class BackoffLM:
    """A random n-gram model. As after SRILM's pruning, an n-gram's suffix may be absent.

    `ngrams` maps tuples of words to (log10 probability, log10 backoff).
    """

    def __init__(self, rng, words, order, has_unknown=True):
        def draw_weights():
            return round(-3 * rng.random(), 4), round(rng.choice([0, rng.uniform(-1, 0.2)]), 4)

        self.order, successors = order, [*words, "</s>"] + ["<unk>"] * has_unknown
        self.ngrams = {
            (word,): (draw_weights()[0] - 0.7, draw_weights()[1]) for word in ["<s>", *successors]
        }
        for length in range(1, order):
            for context in [g for g in self.ngrams if len(g) == length and g[-1] != "</s>"]:
                for word in rng.permutation(successors)[:2].tolist():
                    self.ngrams[(*context, word)] = draw_weights()[0] - 0.7, draw_weights()[1]

    def write(self, path):
        """Write an ARPA file to `path`, and return `path`."""
        sections = [[g for g in self.ngrams if len(g) == n] for n in range(1, self.order + 1)]
        lines = ["\\data\\", *(f"ngram {n}={len(s)}" for n, s in enumerate(sections, 1))]
        for length, section in enumerate(sections, 1):
            lines += ["", f"\\{length}-grams:"]
            for ngram in section:
                score, backoff = self.ngrams[ngram]
                backoff_column = f"\t{backoff}" if length < self.order else ""
                lines.append(f"{score}\t{' '.join(ngram)}{backoff_column}")
        path.write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
        return path

    def score_word(self, context, word):
        if (*context, word) in self.ngrams:
            return self.ngrams[(*context, word)][0]
        if not context:
            return -100.0
        return self.ngrams.get(context, (0, 0))[1] + self.score_word(context[1:], word)

    def __call__(self, words, is_complete=True):
        words = [word if (word,) in self.ngrams else "<unk>" for word in words]
        if is_complete is None:
            return self.score_word((), words[0])
        words = ("<s>", *words) + ("</s>",) * is_complete
        return sum(
            self.score_word(words[max(0, end - self.order + 1) : end], words[end])
            for end in range(1, len(words))
        )


def make_peaked_emissions(names, frame_tokens, peak=0.97):
    """Return log-probabilities with `peak` on each token of `frame_tokens`, such as "a - b |"."""
    frames = np.eye(len(names))[[names.index(name) for name in frame_tokens.split()]]
    with np.errstate(divide="ignore"):
        return np.log(frames * peak + (1 - frames) * (1 - peak) / (len(names) - 1)).astype("f4")
