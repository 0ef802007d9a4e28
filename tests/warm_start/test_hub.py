"""The real Hub client, in a process of its own, against a server on loopback."""

import hashlib
import http.server
import json
import os
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import onward
from tests.support import finish, start


def weights(**values):
    return safetensors.numpy.save({name: np.array(value) for name, value in values.items()})


def index(**shards):
    return json.dumps({"weight_map": shards}).encode()


INDEX = "model.safetensors.index.json"
FILES = {
    "/team/net/resolve/main/model.safetensors": weights(w=1.0),
    "/team/net/resolve/refs%2Fpr%2F1/parts/other.safetensors": weights(w=2.0),
    f"/team/big/resolve/v2/{INDEX}": index(v="1.safetensors", w="2.safetensors"),
    "/team/big/resolve/v2/1.safetensors": weights(v=0.0),
    "/team/big/resolve/v2/2.safetensors": weights(w=3.0),
    f"/team/big/resolve/main/text/{INDEX}": index(w="1.safetensors"),
    "/team/big/resolve/main/text/1.safetensors": weights(w=4.0),
    f"/team/big/resolve/main/stray/{INDEX}": index(w="../text/1.safetensors"),
    f"/team/big/resolve/main/moving/{INDEX}": index(w="newer.safetensors"),
    "/team/big/resolve/main/moving/newer.safetensors": weights(w=5.0),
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
        content = FILES.get(self.path, b"")
        self.send_response(200 if content else 404)
        headers = {
            "ETag": hashlib.sha256(content).hexdigest(),
            "X-Repo-Commit": ("b" if "newer" in self.path else "a") * 40,
            "Content-Length": len(content),
        }
        if not content:
            headers["X-Error-Code"] = "EntryNotFound" if "/big/" in self.path else "RepoNotFound"
        for name, text in headers.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


def warm_start_from(addresses, cache, **variables):
    """Returns the weight that each address gives, or its error."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: v for name, v in os.environ.items() if "proxy" not in name.lower() and "HF_" not in name
        }
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"} | variables
        out, _ = finish(start(sys.executable, "-c", PROGRAM, *addresses, env=environment))
        server.shutdown()
    return out.splitlines()


@pytest.mark.slow
def test_shards_are_fetched_by_their_index_and_then_need_no_network(tmp_path):
    addresses = ["hf://team/big@v2", f"hf://team/big/text/{INDEX}"]
    mistakes = ["hf://team/big@v3", f"hf://team/big/stray/{INDEX}", f"hf://team/big/moving/{INDEX}"]
    *values, empty, stray, moving = warm_start_from(addresses + mistakes, tmp_path)
    assert values == ["3.0", "4.0"]
    assert f"could not download model.safetensors or {INDEX} from team/big" in empty
    assert "outside its folder" in stray
    assert "was changed while its shards were being downloaded" in moving
    assert warm_start_from(addresses[:1], tmp_path, HF_HUB_OFFLINE="1") == ["3.0"]


@pytest.mark.slow
def test_files_are_fetched_by_address_and_a_missing_one_is_explained(tmp_path):
    addresses = [
        "hf://team/net",
        "hf://team/net@refs%2Fpr%2F1/parts/other.safetensors",
        "https://huggingface.co/team/net/blob/main/model.safetensors?download=true",
        "hf://team/nett/model.safetensors",
    ]
    *values, failure = warm_start_from(addresses, tmp_path)
    assert values == ["1.0", "2.0", "1.0"]
    assert "could not download model.safetensors from team/nett" in failure and "HF_TOKEN" in failure


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onward.UsageError, match="`hub` extra"):
        onward.Trainer({"w": 0.0}, lambda model, batch: 0.0).warm_start("hf://team/net")
