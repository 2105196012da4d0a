"""MLflow stores: the folders that hold their files, for a search to look through, and their registered versions."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torch_unlearn.errors import StorageError, explain, require
from torch_unlearn.files.project import Settings
from torch_unlearn.ledger import index
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.places import as_path, is_remote, without_secrets

# The tag that says of a version which ones it has replaced.
REPLACES = "torch_unlearn.replaces"
_SQLITE = "sqlite:///"
# Each store's URI as this process was given it, by the one without a password that the ledger keeps.
_given: dict[str, str] = {}


@dataclass(frozen=True)
class Version:
    """A version of a registered model. `store` is the URI of its store, and `entry` is MLflow's own object."""

    store: str
    entry: Any
    aliases: list[str]
    folder: Path

    def __str__(self) -> str:
        return f"models:/{self.entry.name}/{self.entry.version}"


@dataclass
class Stores:
    """What a project's stores hold.

    Attributes:
        trusted: The stores that the settings or the environment name. Only their models are ever loaded.
        denied: The stores that could not be read, with the cause.
    """

    folders: set[Path] = field(default_factory=set)
    versions: list[Version] = field(default_factory=list)
    trusted: set[str] = field(default_factory=set)
    denied: dict[Any, str] = field(default_factory=dict)


def _plain(uri: str, start: Path) -> str:
    """A store's URI without a password, and with a whole path."""
    if uri.startswith(_SQLITE):
        return _SQLITE + str(start / unquote(uri.removeprefix(_SQLITE)))
    if uri.startswith("databricks") or (is_remote(uri) and not uri.startswith("file:")):
        plain, secrets = without_secrets(uri)
        _given.update({plain: uri} if secrets else {})
        return plain
    return str(start / unquote(uri.removeprefix("file:").removeprefix("//")))


def note_stores(ledger: Ledger, run: str, of_loggers: list[str]) -> None:
    """Enter the stores that a run logs to, by its loggers or by MLflow's own functions."""
    given = list(of_loggers)
    if (mlflow := sys.modules.get("mlflow")) is not None:
        given += [str(mlflow.get_tracking_uri())] if mlflow.is_tracking_uri_set() or mlflow.active_run() else []
    elif (uri := os.environ.get("MLFLOW_TRACKING_URI")) and find_spec("mlflow"):
        given.append(uri)
    uris = {_plain(uri, Path.cwd()) for uri in given}
    for uri in uris.difference(map(str, index.tracked(ledger, [index.STORE])) if uris else ()):
        index.track(ledger, index.File(ledger.path, uri, run, 0, "", index.STORE))


def client_of(store: str) -> Any:
    is_local = store.startswith(_SQLITE) or Path(store).is_absolute()
    if is_local and not Path(store.removeprefix(_SQLITE)).exists():
        # MLflow would make an empty one.
        raise StorageError("It is not on this machine.")
    uri = _given.get(store, store)
    return require("mlflow", "mlflow").MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI", uri))


def open_stores(ledger: Ledger, settings: Settings) -> Stores:
    """Those of the settings, and those that a run has logged to."""
    pinned = {_plain(settings.mlflow, settings.folder)} if settings.mlflow and settings.folder else set()
    of_environment = {_plain(uri, Path.cwd()) for uri in filter(None, [os.environ.get("MLFLOW_TRACKING_URI")])}
    stores = Stores(trusted=pinned | of_environment)
    for store in sorted(pinned.union(map(str, index.tracked(ledger, [index.STORE])))):
        try:
            _read(store, stores)
        except Exception as error:
            cause = explain(error).replace(_given.get(store, store), store)
            stores.denied[store] = (
                f"The MLflow store {store} cannot be read: {cause} If it is gone for good, run `torch-unlearn untrack` "
                "with its URI."
            )
    return stores


def _pages(search: Callable[..., Any], **options: Any) -> Iterator[Any]:
    yield from (page := search(**options))
    token = None
    while page.token and page.token != token:
        yield from (page := search(page_token=(token := page.token), **options))


def _read(store: str, stores: Stores) -> None:
    client = client_of(store)
    from mlflow.entities import ViewType

    # MLflow keeps the files of what has been deleted.
    experiments = _pages(client.search_experiments, view_type=ViewType.ALL)
    stores.folders |= {_folder(client, experiment.artifact_location) for experiment in experiments}
    aliases = {model.name: model.aliases for model in _pages(client.search_registered_models)}
    for entry in sorted(_pages(client.search_model_versions), key=lambda entry: int(entry.version)):
        folder = _folder(client, client.get_model_version_download_uri(entry.name, entry.version))
        own = [alias for alias, number in aliases.get(entry.name, {}).items() if str(number) == str(entry.version)]
        stores.versions.append(Version(store, entry, own, folder))
        stores.folders.add(folder)


def _folder(client: Any, uri: str) -> Path:
    """Where the files lie that one of MLflow's URIs stands for."""
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    scheme, _, rest = uri.partition(":")
    first, _, below = rest.lstrip("/").partition("/")
    if scheme == "runs":
        return _folder(client, client.get_run(first).info.artifact_uri) / below
    if scheme == "models":
        location = client.get_model_version_download_uri(first, below) if below else None
        return _folder(client, location or client.get_logged_model(first).artifact_location)
    if scheme == "mlflow-artifacts":
        uri = MlflowArtifactsRepository.resolve_uri(uri, without_secrets(client.tracking_uri)[0])
    if uri.startswith(("http://", "https://")):
        from torch_unlearn.files.artifacts import PREFIX

        return as_path(PREFIX + uri)
    return as_path(unquote(uri) if scheme == "file" else uri).resolve()
