"""Hub ids, through the real huggingface_hub: against its cache, and against a local server that refuses."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ckpttools
from ckpttools.layouts import model_files_to_fetch
from tests.support import SAMPLES, ckpt_json, opened

REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "unrevised": (404, "RevisionNotFound")}


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = next((refusal for name, refusal in REFUSALS.items() if name in self.path), (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def hub_environment(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "words"), [("gated", "Accept its terms"), ("absent", "Check the spelling"), ("unrevised", "--revision")]
)
def test_a_refusal_is_put_in_plain_words(hub_environment, name, words):
    status, report = ckpt_json("inspect", f"someone/{name}", "--token", "hf_secret", env=hub_environment)

    assert status == 1
    assert words in report["error"]["fix"]
    assert "hf_secret" not in str(report)


def test_offline_the_cache_serves_and_anything_else_is_explained(tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}

    assert ckpt_json("inspect", "someone/tiny", "--cache-dir", tmp_path, env=offline)[1]["kind"] == "model"
    assert (
        "HF_HUB_OFFLINE"
        in ckpt_json("inspect", "someone/other", "--cache-dir", tmp_path, env=offline)[1]["error"]["fix"]
    )


def test_only_one_format_of_weights_is_fetched(tmp_path):
    wanted = ["model.safetensors.index.json", "part-one.safetensors", "config.json", "tokenizer.json", "README.md"]
    others = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "onnx/model.onnx"]
    (tmp_path / wanted[0]).write_text('{"weight_map": {"weight": "part-one.safetensors"}}')
    (tmp_path / "config.json").write_text("{}")

    assert model_files_to_fetch(wanted + others, opened(tmp_path).file) == wanted
