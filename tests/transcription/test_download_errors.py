"""Each path that fetches a model reports the explanation of the hub, here a loopback server."""

import hashlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from subprocess_helpers import run_command

COMMIT = "a" * 40
PROGRAM = """
import sys, time
from fltop import Decoder
from fltop.pyctcdecode import BeamSearchDecoderCTC
from fltop.runtime.process import run_program
from fltop.transcription.pretrained import PretrainedModel

time.sleep = lambda seconds: None  # The hub waits between retries.
loaders = {
    "decoder": Decoder.from_pretrained,
    "pyctcdecode": BeamSearchDecoderCTC.load_from_hf_hub,
    "network": lambda name: PretrainedModel(name, "cpu").samples_per_frame,
}
for name in sys.argv[1:]:
    for label, load in loaders.items():
        run_program(f"{name} {label}", lambda: load(f"test/{name}") and None)
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as each model, with the failure that the model's name describes."""

    def do_GET(self):
        path, files = self.path.split("?")[0], self.server.files
        name, filename = re.search("/test/([^/]+)", path)[1], path.rsplit("/", 1)[1]
        if name == "misspelled":
            self.send_reply(401, **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": key, "size": len(content), "oid": COMMIT}
                for key, content in files.items()
            ]
            self.send_reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            self.send_reply(200, json.dumps({"id": f"test/{name}", "sha": COMMIT}).encode())
        elif name == "gated":
            headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the licence first."}
            self.send_reply(401, **headers)
        elif filename not in files:
            self.send_reply(404, **{"X-Error-Code": "EntryNotFound"})
        elif self.command == "HEAD" or (name == "weights" and filename.endswith(".json")):
            self.send_reply(200, files[filename], ETag=hashlib.sha1(files[filename]).hexdigest())
        # Otherwise the connection closes without a response.

    do_HEAD = do_GET

    def send_reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


def test_load_errors_give_the_explanation_of_the_hub(tiny_wav2vec2, tmp_path):
    expected = {
        "misspelled": "Repository Not Found",
        "gated": "Accept the licence first.",
        "disconnected": "Server disconnected",
        "weights": "Server disconnected",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in tiny_wav2vec2.iterdir()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if key[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            output = run_command(sys.executable, "-c", PROGRAM, *expected, env=environment)
        finally:
            server.shutdown()
    for name, explanation in expected.items():
        for label in ["network"] if name == "weights" else ["decoder", "pyctcdecode", "network"]:
            prefix = f"{name} {label}: error: cannot load the model test/{name}: "
            assert re.search(f"{prefix}.*{explanation}", output), output
    assert "Traceback" not in output
