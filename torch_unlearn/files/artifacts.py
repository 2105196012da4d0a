"""The files that an MLflow server hands out, as an fsspec file system."""

from typing import Any
from urllib.parse import quote

import fsspec
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import augmented_raise_for_status, http_request

# What comes before the server's own URL of a file.
PREFIX = "mlflow+"


class ServedFiles(fsspec.AbstractFileSystem):
    """It lists, reads by range and deletes. MLflow's own client does the writing."""

    protocol = (f"{PREFIX}http", f"{PREFIX}https")

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix(PREFIX)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        entries = HttpArtifactRepository(path).list_artifacts()
        kinds = ("file", "directory")
        return [{"name": f"{path}/{one.path}", "type": kinds[one.is_dir], "size": one.file_size} for one in entries]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if not (found := [entry for entry in self.ls(path.rpartition("/")[0]) if entry["name"] == path]):
            raise FileNotFoundError(path)
        return found[0]

    def _send(self, method: str, path: str, **headers: str) -> Any:
        folder, _, name = path.rpartition("/")
        response = http_request(get_default_host_creds(folder), f"/{quote(name)}", method, extra_headers=headers)
        augmented_raise_for_status(response)
        return response

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        response = self._send("GET", path, **({"Range": f"bytes={start}-{end - 1}"} if end else {}))
        return bytes(response.content if response.status_code == 206 else response.content[start:end])

    def rm_file(self, path: str) -> None:
        self._send("DELETE", path)


for name in ServedFiles.protocol:
    fsspec.register_implementation(name, ServedFiles, clobber=True)
