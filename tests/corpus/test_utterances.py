import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.corpus.utterances import Shard, read_utterances, select_shard
from fltop.transcription.transcript import Utterance


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.floats(0.1, 30)), min_size=1), st.integers(1, 6)
)
def test_shards_partition_the_corpus_by_duration(segments, shard_count):
    utterances = [Utterance("id", key, key, duration=seconds) for key, seconds in segments]
    shards = [
        dict(select_shard(utterances, Shard(number + 1, shard_count)))
        for number in range(shard_count)
    ]
    assert sorted(index for shard in shards for index in shard) == list(range(len(segments)))
    durations = [seconds for _, seconds in segments]
    for shard in shards:
        deviation = sum(durations[index] for index in shard) - sum(durations) / shard_count
        assert abs(deviation) <= max(durations) + 1e-6


def test_reading_a_data_directory_does_not_keep_it_in_memory(tmp_path):
    count, text = 3000, "WORD " * 1000
    (tmp_path / "wav.scp").write_text("".join(f"u{i} {i}.wav\n" for i in range(count)))
    (tmp_path / "text").write_text("".join(f"u{i} {text}\n" for i in range(count)))
    tracemalloc.start()
    actual_count = sum(1 for _ in select_shard(read_utterances([tmp_path]), Shard()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual_count == count and peak < count * len(text) / 2
