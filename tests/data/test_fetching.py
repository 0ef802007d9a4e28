import functools
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import onward

CONTENT = b"To be, or not to be.\n" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path/site` on loopback, and lists what was asked for."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    (site := tmp_path / "site").mkdir()
    (site / "play.txt").write_bytes(CONTENT)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=site)
    ) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, data_dir=None, file="play.txt", sha256=SHA256):
    return onward.fetch_data("plays/hamlet.txt", data_dir, url=f"{server.url}/{file}", sha256=sha256)


def test_a_file_is_downloaded_once_and_again_if_its_copy_is_damaged(server):
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(lambda _: fetch(server, sha256=SHA256.upper()), range(4)))
    assert (path.name, path.read_bytes(), server.asked) == ("hamlet.txt", CONTENT, ["/play.txt"])
    path.write_bytes(CONTENT[:-1])
    assert fetch(server).read_bytes() == CONTENT and len(server.asked) == 2


def test_a_bad_download_is_explained_and_not_kept(server, tmp_path):
    with pytest.raises(
        onward.UsageError, match=f"has the SHA-256 checksum {SHA256}, but 0+ was expected.*--data-dir"
    ):
        fetch(server, sha256="0" * 64)
    with pytest.raises(
        onward.UsageError, match=r"gone.txt can't be downloaded \(HTTP Error 404.*--data-dir"
    ) as error:
        fetch(server, file="gone.txt?token=secret")
    assert "secret" not in str(error.value)
    assert not list((tmp_path / "cache").rglob("*hamlet*"))


@pytest.mark.parametrize("place", ["plays/hamlet.txt", "hamlet.txt"])
@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_data_dir_is_used_as_it_is(place, prefix, server, tmp_path):
    (tmp_path / "mine/plays").mkdir(parents=True)
    with pytest.raises(
        onward.UsageError, match=r"not find .*mine/plays/hamlet.txt or .*mine/hamlet.txt.*play.txt"
    ):
        fetch(server, f"{prefix}{tmp_path}/mine")
    (tmp_path / "mine" / place).write_text("My own play.")
    assert fetch(server, f"{prefix}{tmp_path}/mine").read_text() == "My own play."
    assert not server.asked


def test_bad_arguments_are_refused(server):
    with pytest.raises(onward.UsageError, match="sha256: expected 64 hex digits"):
        fetch(server, sha256="../elsewhere")
    with pytest.raises(onward.UsageError, match="url: expected an HTTP or HTTPS address"):
        onward.fetch_data("a.txt", None, url="example.org/a.txt", sha256=SHA256)


def test_no_message_shows_a_secret_and_each_names_the_argument(server, tmp_path):
    with pytest.raises(
        onward.UsageError, match=r"not find \S+/mine/plays/hamlet.txt or .*`data_dir`"
    ) as error:
        fetch(server, f"{server.url}/mine?token=secret", file="play.txt?key=secret")
    assert "secret" not in str(error.value)
    with pytest.raises(onward.UsageError, match=r"can't be downloaded.*`data_dir`") as error:
        fetch(server, file="a play.txt?token=secret")
    assert "secret" not in str(error.value)
    with pytest.raises(onward.UsageError, match="expected an HTTP") as error:
        onward.fetch_data("a.txt", None, url="htps://me:secret@127.0.0.1/a.txt?token=secret", sha256=SHA256)
    assert "secret" not in str(error.value)


def test_a_data_dir_keeps_its_query_at_the_end(server, tmp_path):
    (tmp_path / "site/hamlet.txt").write_text("My own play.")
    assert fetch(server, f"{server.url}?token=secret").read_text() == "My own play."
    assert server.asked[-1] == "/hamlet.txt?token=secret"


def test_brackets_in_a_web_address_are_a_part_of_its_name(server, tmp_path):
    (tmp_path / "site/plays[2]").mkdir()
    (tmp_path / "site/plays[2]/hamlet.txt").write_text("My own play.")
    assert fetch(server, f"{server.url}/plays[2]").read_text() == "My own play."
