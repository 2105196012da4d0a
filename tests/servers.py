"""A real PostgreSQL and an S3 server on this machine, for the tests and the benchmark."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "open:s@same/9"
IN_A_URL = "open%3As%40same%2F9"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def postgres_programs():
    """The folder with PostgreSQL's programs, or None."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


def lacking(*needs):
    """Those of some modules, and of "postgres", that are not installed."""
    return [
        name for name in needs if not (postgres_programs() if name == "postgres" else importlib.util.find_spec(name))
    ]


class Postgres:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        # The server refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        (folder / "password").write_text(PASSWORD)
        for path in (folder, folder / "password") if self.user else ():
            shutil.chown(path, self.user)
        self.call("initdb", "--username=desk", "--auth=scram-sha-256", f"--pwfile={folder}/password", "--no-sync")

    def call(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder}"
        self.call("pg_ctl", "start", "--wait", "-o", options, "-l", self.folder / "log")

    def stop(self):
        """Stop it as a power cut would."""
        self.call("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, name):
        return f"postgresql://desk:{IN_A_URL}@127.0.0.1:{self.port}/{name}"

    def run(self, statement, name="postgres"):
        import psycopg

        with psycopg.connect(self.url(name), autocommit=True) as db:
            db.execute(statement)

    def new_database(self):
        self.run(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return self.url(name)


@contextmanager
def postgres():
    # The user "nobody" must be able to reach it, and a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def listening(*arguments):
    """The URL of a Python module that serves HTTP, and takes --host and --port."""
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                assert server.poll() is None, f"{arguments} has ended"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@contextmanager
def s3():
    """An S3 server, to which this process and its children are pointed for good."""
    with listening("moto.server") as url:
        os.environ.update(AWS_ENDPOINT_URL=url, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
        os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
        yield


def new_bucket(keeps_versions=False):
    import s3fs

    system, name = s3fs.S3FileSystem(), f"b{uuid.uuid4().hex[:12]}"
    system.mkdir(name)
    if keeps_versions:
        system.make_bucket_versioned(name)
    return f"s3://{name}"
