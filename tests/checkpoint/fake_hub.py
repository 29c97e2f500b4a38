"""An in-memory hub for the real client to talk to."""

import hashlib
import importlib
import re

from checkpoint.model_files import save_projector, save_text_model
from huggingface_hub import get_session

http = importlib.import_module(type(get_session()).__module__.split(".")[0])
COMMIT = "1" * 40


class FakeHub:
    """Serves `folder` as the main branch of the repository user/Tiny."""

    def __init__(self, folder):
        self.folder, self.requests, self.fetched, self.peeked = folder, 0, [], {}
        self.online, self.gated, self.refused, self.status, self.ranges, self.xet = True, False, None, None, True, None
        self.refs, self.earlier = {"main": COMMIT}, {}

    def add_gguf(self, *names):
        for name in names:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (save_projector if "mmproj" in name.lower() else save_text_model)(self.folder / name)

    def tag(self, name):
        """Keep the files as they are under this name. Later changes belong to a new commit."""
        self.refs[name] = self.refs["main"]
        self.earlier[self.refs[name]] = self._files(None)
        self.refs["main"] = str(len(self.refs)) * 40

    def xet_token(self):
        """`xet` is the address of a server that stands for the storage."""
        return {"X-Xet-Cas-Url": self.xet, "X-Xet-Access-Token": "none", "X-Xet-Token-Expiration": str(1 << 33)}

    def _files(self, commit):
        paths = filter(lambda path: path.is_file(), self.folder.rglob("*"))
        return self.earlier.get(commit) or {p.relative_to(self.folder).as_posix(): p.read_bytes() for p in paths}

    def __call__(self, request):
        self.requests += 1
        path = request.url.path
        if not self.online:
            raise http.ConnectError("no route", request=request)
        if self.status:
            return http.Response(self.status)
        if path == "/token":
            return http.Response(200, headers=self.xet_token())
        if "/user/Tiny" not in path:
            return http.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, _, rest = path.partition("/user/Tiny")[2].removeprefix("/").partition("/")
        revision, _, name = rest.partition("/") if kind == "resolve" else (rest or "main", "", "")
        if (commit := self.refs.get(revision, revision)) not in self.refs.values():
            return http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self._files(commit)
        tags = {name: hashlib.sha1(name.encode() + data).hexdigest() for name, data in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return http.Response(200, json=tree)
        if kind != "resolve":
            return http.Response(200, json={"id": "user/Tiny", "sha": commit})
        if self.gated:
            return http.Response(401, headers={"X-Error-Code": "GatedRepo"})
        if name == self.refused:
            return http.Response(418)
        if name not in files:
            return http.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": tags[name]}
        if self.xet and name.endswith(".safetensors"):
            headers |= {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{self.xet}/token"}
        if self.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            part = files[name][int(wanted[1]) : int(wanted[2]) + 1]
            self.peeked[name] = self.peeked.get(name, 0) + len(part)
            return http.Response(206, headers=headers, content=part)
        if request.method == "GET":
            self.fetched.append(name)
        return http.Response(200, headers=headers, content=files[name])
