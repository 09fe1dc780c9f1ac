"""The real client against an SFTP server on loopback, which serves one temporary folder."""

import contextlib
import os
import socket
import threading
import traceback

import paramiko
import pytest
import torch

from composer.models import ComposerClassifier
from composer.testing import Task
from composer.utils.checkpoint import CheckpointError, read_checkpoint
from composer_core.file_helpers import without_passwords
from composer_remote import ObjectStore, open_folder

PASSWORD = "s3:cr@et"
TASK = Task(lambda: ComposerClassifier(torch.nn.Linear(4, 3), num_classes=3), lambda: [(torch.ones(4), 1)] * 24)


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == PASSWORD else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def answering(method):
    def call(self, path, *args):
        try:
            return method(self, self.root / path.lstrip("/"), *args) or paramiko.SFTP_OK
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    return call


class Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self.root = root

    stat = answering(lambda self, path: paramiko.SFTPAttributes.from_stat(path.stat()))
    mkdir = answering(lambda self, path, attributes: path.mkdir())
    remove = answering(lambda self, path: path.unlink())
    posix_rename = answering(lambda self, path, new: os.replace(path, self.root / new.lstrip("/")))

    def list_folder(self, path):
        folder = self.root / path.lstrip("/")
        if not folder.exists():
            return paramiko.SFTP_NO_SUCH_FILE
        return [paramiko.SFTPAttributes.from_stat(file.stat(), file.name) for file in folder.iterdir()]

    @answering
    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = handle.writefile = path.open("wb" if flags & os.O_WRONLY else "rb", buffering=0)
        return handle


class Server:
    def __init__(self, root):
        self.root, self.key, self.connections, self.hangs_up = root, paramiko.ECDSAKey.generate(), [], 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"sftp://me:{PASSWORD}@127.0.0.1:{self.listener.getsockname()[1]}/run"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with contextlib.suppress(OSError):
            while line := self.listener.accept()[0]:
                if self.hangs_up:
                    self.hangs_up -= 1
                    line.close()
                    continue
                self.connections.append(connection := paramiko.Transport(line))
                connection.add_server_key(self.key)
                connection.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, self.root)
                connection.start_server(threading.Event(), Login())

    def drop(self):
        for connection in self.connections:
            connection.close()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # or the client would offer the user's keys
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("COMPOSER_REMOTE_RETRY_SECONDS", "30")
    server = Server(tmp_path)
    yield server
    with contextlib.suppress(OSError):
        server.listener.shutdown(socket.SHUT_RDWR)
    server.listener.close()
    server.drop()


def test_a_run_saves_and_resumes_and_its_locations_open_without_showing_the_password(server):
    options = {"save_folder": server.url, "run_name": "run", "autoresume": True, "save_num_checkpoints_to_keep": 1}
    (location,) = TASK.fit(**options).saved_checkpoints
    assert location == server.url.replace(PASSWORD, "***") + "/ep2-ba6-rank0.pt"
    assert [path.name for path in server.root.glob("run/*.pt")] == ["ep2-ba6-rank0.pt"]
    assert read_checkpoint(location)["state"]["timestamp"]["batch"] == 6
    assert TASK.trainer(**options).state.timestamp.batch == 6


def test_a_dropped_connection_is_made_anew(server):
    folder = open_folder(server.url)
    server.drop()
    with pytest.warns(UserWarning, match="Trying again") as caught:
        folder.store("file", lambda path: path.write_text("whole"))
        folder.flush()
    assert (server.root / "run/file").read_text() == "whole"
    assert not any(PASSWORD in str(warning.message) for warning in caught)


def test_a_server_that_is_down_at_the_start_is_waited_for(server):
    server.hangs_up = 2
    with pytest.warns(UserWarning, match="Trying again"):
        assert open_folder(server.url).names() == []


def test_a_wrong_password_is_final_and_is_not_shown(server):
    with pytest.raises(CheckpointError, match="credentials") as caught:
        open_folder(server.url.replace(PASSWORD, PASSWORD.upper())).prepare()
    assert len(server.connections) == 2
    assert PASSWORD.upper() not in "".join(traceback.format_exception(caught.value))


def test_no_error_shows_the_password(server, monkeypatch):
    def quote_the_url(*args):
        raise RuntimeError(f"cannot get {server.url}/file")

    monkeypatch.setattr("fsspec.implementations.sftp.SFTPFileSystem.cat_file", quote_the_url)
    for request in (
        lambda: ObjectStore(server.url).read("file"),
        lambda: ObjectStore(server.url.replace("sftp", "nope")),
        lambda: ObjectStore(server.url.replace(f"me:{PASSWORD}", "stranger:***")),
    ):
        with pytest.raises((OSError, ValueError), match=r":\*\*\*@") as caught:
            request()
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_the_cores_own_errors_mask_the_password(server, monkeypatch):
    with pytest.raises(ValueError, match=r"Cannot fill in 'sftp://me:\*\*\*@127"):
        TASK.trainer(save_folder=server.url + "/{misspelt}")
    monkeypatch.setattr("composer_core.checkpoint._folder.call_hook", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match=r"No plugin opens sftp://me:\*\*\*@127"):
        read_checkpoint(f"{server.url}/latest.pt")


def test_an_account_named_after_a_url_is_not_taken_for_a_password():
    message = "gs://bucket: trainer@project.example may not write"
    assert without_passwords(message) == message


def test_the_error_for_a_missing_checkpoint_masks_the_password(server):
    with pytest.raises(FileNotFoundError, match=r"me:\*\*\*@"):
        read_checkpoint(f"{server.url}/nothing.pt")
