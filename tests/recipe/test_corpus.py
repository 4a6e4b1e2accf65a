"""Downloading a corpus, and preparing manifests and features from valid and invalid files."""

import functools
import http.server
import tarfile
import threading

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import compute_fbank
import download
import prepare_manifests
import stamp
from subprocess_helpers import RECIPE, ROOT, make_recipe_command, run_command


@pytest.fixture
def subset(tmp_path):
    """Two utterances of the demo corpus, as FLAC files in a subset named dev-clean."""
    source, chapter = RECIPE / "demo/dev-demo/1/2", tmp_path / "LibriSpeech/dev-clean/1/2"
    chapter.mkdir(parents=True)
    lines = (source / "1-2.trans.txt").read_text().splitlines(keepends=True)[:2]
    (chapter / "1-2.trans.txt").write_text("".join(lines))
    for utterance_id in (line.split()[0] for line in lines):
        samples, sample_rate = soundfile.read(source / f"{utterance_id}.opus")
        soundfile.write(chapter / f"{utterance_id}.flac", samples, sample_rate)
    return tmp_path / "LibriSpeech/dev-clean"


def make_cuts(subset):
    return list(map(prepare_manifests.make_cut, prepare_manifests.read_subset(subset)))


def test_read_subset_ignores_case_bom_and_white_space(subset):
    expected = make_cuts(subset)
    for path in subset.rglob("*.trans.txt"):
        text = path.read_text().lower().replace(" ", "\t ").replace("\n", " \r\n\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07\xff")  # From macOS.
    assert make_cuts(subset) == expected


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "there is no"),
        (lambda path: path.write_bytes(b"not audio"), "is corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is corrupt"),
        (lambda path: soundfile.write(path, np.zeros((16000, 2)), 16000), "must be one channel"),
        (lambda path: soundfile.write(path, np.zeros(9), 16000), "at least 0.1 s"),
    ],
)
def test_invalid_audio_raises_an_error_with_its_path(subset, tmp_path, corrupt_file, message):
    path = min(subset.rglob("*.flac"))
    corrupt_file(path)
    with (
        compute_fbank.LilcomChunkyWriter(tmp_path / "features.lca") as storage,
        pytest.raises(ValueError, match=message) as error,
    ):
        compute_fbank.compute_features(make_cuts(subset)[0], storage)
    assert path.name in str(error.value)


@pytest.mark.parametrize("suffix", [".wav", ".opus"])
def test_compute_features_resamples_48_khz_audio(subset, tmp_path, suffix):
    with compute_fbank.LilcomChunkyWriter(tmp_path / "features.lca") as storage:
        expected = compute_fbank.compute_features(make_cuts(subset)[0], storage)
        path = min(subset.rglob("*.flac"))
        samples = resample_poly(soundfile.read(path)[0], 3, 1)
        path.unlink()
        format_options = {"format": "OGG", "subtype": "OPUS"} if suffix == ".opus" else {}
        soundfile.write(path.with_suffix(suffix), samples, 48000, **format_options)
        actual = compute_fbank.compute_features(make_cuts(subset)[0], storage)
    assert np.median(np.abs(actual.load_features() - expected.load_features())) < 0.5


def test_manifest_fingerprint_changes_with_audio_of_the_same_length(subset, tmp_path):
    def prepare_and_fingerprint():
        run_command(ROOT / "local/prepare_manifests.py", tmp_path / "manifests", subset)
        return stamp.compute_fingerprint(tmp_path / "manifests")

    before, path = prepare_and_fingerprint(), min(subset.rglob("*.flac"))
    soundfile.write(path, soundfile.read(path)[0] / 2, 16000)
    assert prepare_and_fingerprint() != before


def test_download_file_raises_on_a_dropped_connection_and_resumes(tmp_path):
    content = bytes(range(250))

    class TruncatingHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, start=0):
            self.send_response(200)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", len(content) - start)
            self.end_headers()

        def do_GET(self):
            start = int(self.headers["Range"].strip("bytes=-"))
            self.do_HEAD(start)
            self.wfile.write(content[start : start + 150])

    with http.server.HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/lm"
        with pytest.raises(OSError, match="ended after 150 of 250"):
            download.download_file(url, tmp_path / "lm")
        download.download_file(url, tmp_path / "lm")
        server.shutdown()
    assert (tmp_path / "lm").read_bytes() == content


def test_download_stage_recovers_from_a_corrupt_archive(subset, tmp_path):
    server_root = tmp_path / "server_root"
    for name in "4-gram.arpa.gz", "3-gram.pruned.1e-7.arpa.gz":
        (server_root / "11").mkdir(parents=True, exist_ok=True)
        (server_root / "11" / name).write_text(name)
    (server_root / "12").mkdir()
    (server_root / "12/dev-clean.tar.gz").write_text("an error page")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=server_root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = make_recipe_command(
            tmp_path, "--corpus", "mini", "--lm", "official", "--pretrained", "any"
        )
        command += ("--mirror", f"http://127.0.0.1:{server.server_port}", "--stop-stage", 1)
        command += ("--dev-sets", "dev-clean", "--test-sets", "dev-clean")
        assert "dev-clean.tar.gz is damaged" in run_command(*command, expect_success=False)
        with tarfile.open(server_root / "12/dev-clean.tar.gz", "w:gz") as archive:
            archive.add(subset, "LibriSpeech/dev-clean")
        archive_bytes = (server_root / "12/dev-clean.tar.gz").read_bytes()
        (tmp_path / "flipped.tar.gz").write_bytes(
            archive_bytes[:-8] + bytes([archive_bytes[-8] ^ 1]) + archive_bytes[-7:]
        )
        with pytest.raises(ValueError, match="CRC"):
            download.extract_archive(tmp_path / "flipped.tar.gz")
        assert "2 utterances" in run_command(*command)
        assert "done in" not in run_command(*command, "--mirror=")
        server.shutdown()
    assert (tmp_path / "download/lm/4-gram.arpa.gz").read_text() == "4-gram.arpa.gz"
