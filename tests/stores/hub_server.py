"""A Hub on loopback, which speaks the protocol that huggingface_hub's source shows, with its CDN on another port."""

import base64
import hashlib
import json
import os
import re
import sys
import threading
from collections import namedtuple
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

WRITER, READER = "hf_" + "w" * 34, "hf_" + "r" * 34
ROLES = {WRITER: "write", READER: "read"}
OWNERS = ("me", "team")
SIGNATURE = "Signature=signed-secret"
PAGE_ENTRIES, PART_BYTES = 4, 1 << 12

Request = namedtuple("Request", "method path query headers body is_cdn")


class Refusal(Exception):
    def __init__(self, status, code="", message="refused"):
        self.answer = status, {"X-Error-Code": code, "X-Error-Message": message}, {"error": message}


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    """The files of each, oldest first."""
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(os.urandom(8)).hexdigest()
        self.commits[sha], self.branches[branch] = dict(files), sha
        return sha

    def resolve(self, revision):
        if (sha := (self.branches | self.tags).get(revision, revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pt", ".pth"))


def git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Hub:
    """`before` sees each request, and may act or answer in the Hub's place. `after` may change the answer."""

    def __init__(self):
        self.repos, self.objects, self.parts, self.requests = {}, {}, {}, []
        self.before = lambda request: None
        self.after = lambda request, answer: answer
        self.url = self.cdn = None

    def create(self, repo, **settings):
        self.repos[repo] = Repository(**settings)
        self.repos[repo].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return self.repos[repo]

    def put(self, repo, files, branch="main", **settings):
        """Make these the files of a branch, and return the commit."""
        repository = self.repos.get(repo) or self.create(repo, **settings)
        self.objects |= {sha256(data): data for data in files.values()}
        return repository.commit(next(iter(repository.commits.values())) | files, branch)

    def files(self, repo, branch="main"):
        files = self.repos[repo].commits[self.repos[repo].resolve(branch)]
        return {name: data for name, data in files.items() if name != ".gitattributes"}

    def answer(self, request):
        self.requests.append(request)
        try:
            return self.after(request, self.before(request) or self._route(request))
        except Refusal as refusal:
            return refusal.answer

    def _route(self, request):
        role = ROLES.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        path = request.path
        if request.is_cdn:
            return self._storage(request, *path.split("/")[1:])
        if path == "/api/validate-yaml":
            return self._validate(json.loads(request.body)["content"])
        if path in ("/api/whoami-v2", "/api/repos/create"):
            return self._account(request, role)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git/info)?(?:/(\w+)(?:/([^/]+)(?:/(.*))?)?)?", path)
        repo, verb, revision, rest = (unquote(part or "") for part in match.groups()) if match else ("",) * 4
        repository = self.repos.get(repo)
        if repository is None or (repository.private and not role):
            raise Refusal(404 if role else 401, "RepoNotFound")
        if request.method == "POST" and role != "write":
            raise Refusal(403 if role else 401, message="You must use a write token to upload to a repository")
        return getattr(self, f"_{verb or 'revision'}")(request, repo, repository, revision or "main", rest)

    def _account(self, request, role):
        if role is None:
            raise Refusal(401, message="Invalid credentials in Authorization header")
        if request.method == "GET":
            return 200, {}, {"name": OWNERS[0], "orgs": [{"name": OWNERS[1]}], "auth": {"accessToken": {"role": role}}}
        asked = json.loads(request.body)
        if role != "write" or asked["organization"] not in OWNERS:
            raise Refusal(403)
        if (repo := f"{asked['organization']}/{asked['name']}") in self.repos:
            raise Refusal(409, message="You already created this model repo")
        self.create(repo, private=asked.get("private", asked.get("visibility") == "private"))
        return 200, {}, {"url": f"{self.url}/{repo}"}

    def _validate(self, card):
        front = re.match(r"\s*---\r?\n(.*?)^---", card, re.DOTALL | re.MULTILINE)
        base = ((front and yaml.safe_load(front[1])) or {}).get("base_model", "valid")
        if all(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) for name in (base if isinstance(base, list) else [base])):
            return 200, {}, {}
        return 400, {}, {"errors": [{"message": f'"base_model" with value "{base}" is not valid.'}]}

    def _revision(self, request, repo, repository, revision, rest):
        sha = repository.resolve(revision)
        siblings = [{"rfilename": name} for name in repository.commits[sha]]
        facts = {"id": repo, "sha": sha, "private": repository.private, "siblings": siblings}
        return 200, {}, facts | {"downloads": 0, "likes": 0, "tags": []}

    def _refs(self, request, repo, repository, revision, rest):
        def listed(refs):
            return [{"name": name, "ref": name, "targetCommit": sha} for name, sha in refs.items()]

        return 200, {}, {"branches": listed(repository.branches), "tags": listed(repository.tags), "converts": []}

    def _commits(self, request, repo, repository, revision, rest):
        facts = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
        return 200, {}, [facts | {"id": sha} for sha in reversed(repository.commits)]

    def _branch(self, request, repo, repository, branch, rest):
        if branch in repository.branches:
            raise Refusal(409)
        repository.branches[branch] = repository.resolve(json.loads(request.body).get("startingPoint", "main"))
        return 200, {}, {}

    def _tree(self, request, repo, repository, revision, rest):
        files = repository.commits[repository.resolve(revision)]
        folders = {str(parent) for name in files for parent in Path(name).parents[:-1]}
        entries = [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)]
        for name, data in files.items():
            lfs = {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large(name) else {}
            entries.append({"type": "file", "path": name, "oid": git_id(data), "size": len(data)} | lfs)
        end = int(request.query.get("cursor", ["0"])[0]) + PAGE_ENTRIES
        link = {"Link": f'<{self.url}{request.path}?recursive=true&cursor={end}>; rel="next"'}
        return 200, link if end < len(entries) else {}, entries[end - PAGE_ENTRIES : end]

    def _resolve(self, request, repo, repository, revision, name):
        if repository.gated:
            raise Refusal(403, "GatedRepo")
        if (data := repository.commits[sha := repository.resolve(revision)].get(name)) is None:
            raise Refusal(404, "EntryNotFound")
        if not is_large(name):
            return self._ranged(request, data, {"X-Repo-Commit": sha, "ETag": f'"{git_id(data)}"'})
        linked = {"X-Repo-Commit": sha, "X-Linked-Etag": f'"{sha256(data)}"', "X-Linked-Size": len(data)}
        return 302, linked | {"Location": f"{self.cdn}/objects/{sha256(data)}?{SIGNATURE}"}, b""

    def _ranged(self, request, data, headers):
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            return 200, headers, data
        first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]

    def _preupload(self, request, repo, repository, revision, rest):
        files, asked = repository.commits[repository.resolve(revision)], json.loads(request.body)
        ignored = asked.get("gitIgnore", files.get(".gitignore", b"").decode()).split()

        def verdict(name):
            old = {"oid": (sha256 if is_large(name) else git_id)(files[name])} if name in files else {}
            mode = "lfs" if is_large(name) else "regular"
            return {"path": name, "uploadMode": mode, "shouldIgnore": any(fnmatch(name, p) for p in ignored)} | old

        return 200, {}, {"files": [verdict(file["path"]) for file in asked["files"]]}

    def _lfs(self, request, repo, repository, _objects, action):
        asked = json.loads(request.body)
        if action == "verify":
            if len(self.objects.get(asked["oid"], b"")) != asked["size"]:
                raise Refusal(404)
            return 200, {}, {}

        def actions(oid, size):
            upload = {"href": f"{self.cdn}/objects/{oid}?{SIGNATURE}"}
            if size > PART_BYTES:
                numbers = range(1, -(-size // PART_BYTES) + 1)
                urls = {f"{number:05}": f"{self.cdn}/parts/{oid}/{number}?{SIGNATURE}" for number in numbers}
                upload = {"href": f"{self.cdn}/complete/{oid}", "header": {"chunk_size": str(PART_BYTES)} | urls}
            verify = {"href": f"{self.url}/{repo}.git/info/lfs/objects/verify"}
            return {} if oid in self.objects else {"actions": {"upload": upload, "verify": verify}}

        return 200, {}, {"transfer": "basic", "objects": [each | actions(**each) for each in asked["objects"]]}

    def _storage(self, request, kind, oid, number=None):
        if request.method in ("GET", "HEAD"):
            return self._ranged(request, self.objects[oid], {"ETag": f'"{oid}"'})
        data = request.body
        if kind == "parts":
            self.parts[oid, int(number), git_id(data)] = data
            return 200, {"ETag": git_id(data)}, b""
        if kind == "complete":
            data = b"".join(self.parts[oid, part["partNumber"], part["etag"]] for part in json.loads(data)["parts"])
        if sha256(data) != oid:
            raise Refusal(400, message="wrong digest")
        self.objects[oid] = data
        return 200, {}, {}

    def _commit(self, request, repo, repository, branch, rest):
        header, *operations = map(json.loads, request.body.splitlines())
        if branch not in repository.branches:
            raise Refusal(404, "RevisionNotFound")
        if header["value"].get("parentCommit", head := repository.branches[branch]) != head:
            raise Refusal(412, message="A commit has happened since. Please refresh and try again.")
        files = dict(repository.commits[head])
        for key, value in ((operation["key"], operation["value"]) for operation in operations):
            if key == "deletedFile":
                if files.pop(value["path"], None) is None:
                    raise Refusal(404, "EntryNotFound", "A file with this name doesn't exist")
            elif key == "lfsFile" and value["oid"] not in self.objects:
                raise Refusal(400, message="an LFS pointer points to a file that does not exist")
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else self.objects[value["oid"]]
                )
                self.objects[sha256(files[value["path"]])] = files[value["path"]]
        sha = repository.commit(files, branch)
        return 200, {}, {"commitOid": sha, "commitUrl": f"{self.url}/{repo}/commit/{sha}"}


@contextmanager
def _serving(hub, *, is_cdn):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_):
            pass

        def do_GET(self):
            url = urlsplit(self.path)
            request = Request(self.command, url.path, parse_qs(url.query), self.headers, self._body(), is_cdn)
            status, headers, body = hub.answer(request)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"Content-Length": len(body)} | headers
            self.close_connection = headers["Content-Length"] != len(body)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_PUT = do_GET

        def _body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:size]
            self.rfile.readline()
            return body

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def configure(monkeypatch, **constants):
    """Set what the library reads from the environment when it is imported. Old releases copy it into each module."""
    import huggingface_hub.hf_api  # Not earlier, since tests/conftest.py sets HF_HUB_OFFLINE after importing this.

    for module in [module for name, module in sys.modules.items() if name.startswith("huggingface_hub.")]:
        for name in constants.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, constants[name])
    getattr(huggingface_hub.utils._http, "reset_sessions", lambda: None)()


def set_offline(monkeypatch, is_offline=True):
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(is_offline)))
    configure(monkeypatch, HF_HUB_OFFLINE=is_offline)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub that this process and its children use, with a write token and the empty cache `hub.cache`."""
    configure(monkeypatch)  # So that the library is not first imported under this test's environment.
    hub, home = Hub(), tmp_path / "hf"
    hub.cache = home / "hub"
    with _serving(hub, is_cdn=False) as hub.url, _serving(hub, is_cdn=True) as hub.cdn:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        switches = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": WRITER, "NO_PROXY": "*"}
        for name, value in (variables | switches).items():
            monkeypatch.setenv(name, value)
        configure(
            monkeypatch,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(hub.cache),
            HF_TOKEN_PATH=str(home / "token"),
            **dict.fromkeys(switches, True),
        )
        set_offline(monkeypatch, False)
        monkeypatch.chdir(tmp_path)
        yield hub
        monkeypatch.undo()
        configure(monkeypatch)
