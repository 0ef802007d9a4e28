"""The real Hub client, in a process of its own, against a server on loopback."""

import hashlib
import http.server
import os
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import onward
from tests.support import finish, start

FILES = {
    "/team/net/resolve/main/model.safetensors": 1.0,
    "/team/net/resolve/refs%2Fpr%2F1/parts/other.safetensors": 2.0,
}
PROGRAM = """
import sys, onward
trainer = onward.Trainer({"w": 0.0}, lambda model, batch: 0.0)
for address in sys.argv[1:]:
    try:
        trainer.warm_start(address)
        print(trainer.model["w"])
    except onward.UsageError as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        value = FILES.get(self.path)
        content = safetensors.numpy.save({"w": np.array(value)}) if value else b""
        self.send_response(200 if value else 404)
        headers = {
            "ETag": hashlib.sha256(content).hexdigest(),
            "X-Repo-Commit": "a" * 40,
            "Content-Length": len(content),
        }
        for name, text in (headers | ({} if value else {"X-Error-Code": "RepoNotFound"})).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.mark.slow
def test_files_are_fetched_by_address_and_a_missing_one_is_explained(tmp_path):
    addresses = [
        "hf://team/net",
        "hf://team/net@refs%2Fpr%2F1/parts/other.safetensors",
        "https://huggingface.co/team/net/blob/main/model.safetensors?download=true",
        "hf://team/nett/model.safetensors",
    ]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: v for name, v in os.environ.items() if "proxy" not in name.lower() and "HF_" not in name
        }
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        out, _ = finish(start(sys.executable, "-c", PROGRAM, *addresses, env=environment))
        server.shutdown()
    *values, failure = out.splitlines()
    assert values == ["1.0", "2.0", "1.0"]
    assert "could not download model.safetensors from team/nett" in failure and "HF_TOKEN" in failure


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onward.UsageError, match="`hub` extra"):
        onward.Trainer({"w": 0.0}, lambda model, batch: 0.0).warm_start("hf://team/net")
