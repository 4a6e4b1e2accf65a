#!/usr/bin/env python3
"""Download a LibriSpeech subset, or the official language models, from OpenSLR, with resume."""

import argparse
import gzip
import http.client
import os
import socket
import tarfile
import urllib.request
import zlib
from pathlib import Path

from lhotse.recipes.librispeech import LIBRISPEECH, MINI_LIBRISPEECH
from lhotse.utils import resumable_download, safe_extract

from fltop.runtime.process import run_script

LM_FILES = ("4-gram.arpa.gz", "3-gram.pruned.1e-7.arpa.gz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("part", choices=[*LIBRISPEECH, *MINI_LIBRISPEECH, "lm"])
    args = parser.parse_args()
    # An environment variable, because a changed argument would invalidate the step.
    mirror = os.environ.get("OPENSLR_MIRROR") or "https://www.openslr.org/resources"
    socket.setdefaulttimeout(60)

    if args.part == "lm":
        for name in LM_FILES:
            download_file(f"{mirror}/11/{name}", args.output / name)
    else:
        archive = args.output / f"{args.part}.tar.gz"
        download_file(f"{mirror}/{12 if args.part in LIBRISPEECH else 31}/{archive.name}", archive)
        extract_archive(archive)


def download_file(url: str, path: Path) -> None:
    """Download `url` to `path`. After an error, the partial file stays for the next attempt."""
    try:
        # lhotse treats a dropped connection as the end of the file.
        request = urllib.request.Request(url, method="HEAD", headers={"User-Agent": "fltop"})
        with urllib.request.urlopen(request) as response:
            expected_size = int(response.headers.get("Content-Length", 0))
            if response.headers.get("Accept-Ranges") != "bytes":
                path.unlink(missing_ok=True)
        resumable_download(url, path, completed_file_size=expected_size)
        if (size := path.stat().st_size) < expected_size:
            raise OSError(f"the connection ended after {size:,} of {expected_size:,} bytes")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"cannot fetch {url} ({error}); run again, "
            "try --mirror, or give a copy with --corpus-dir or --lm"
        ) from None


def extract_archive(archive: Path) -> None:
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as files:
            safe_extract(files, archive.parent)
            stream.read()  # gzip verifies its checksum at the end of the stream.
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        archive.unlink()
        raise ValueError(f"{archive} is damaged ({error}); run again to download it") from None
    archive.unlink()


if __name__ == "__main__":
    run_script(main)
