"""What fsspec's file systems need in order to behave alike."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.config

S3 = {"s3", "s3a"}
_GCS_RETRIED = ("_request", "_get_file_request", "_get_file_concurrent")
_SILENCE = 120  # seconds, after which an SFTP connection counts as dropped


def connect(url: str, given: Mapping[str, Any]) -> tuple[Any, str]:
    """Return a new file system and the URL's path in it. It keeps no listings, and draws no global random number."""
    protocol = url.partition("://")[0]
    options = {**fsspec.config.conf.get(protocol, {}), **given}
    if protocol in S3:  # botocore's own retries draw from Python's global generator, which would change the run
        once = {"retries": {"mode": "standard", "total_max_attempts": 1}}
        options["config_kwargs"] = {**once, **options.get("config_kwargs", {})}
    files, root = fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **options})
    # Not an argument, because some file systems pass those that they do not know on to their client.
    files.dircache.use_listings_cache = options.get("use_listings_cache", False)
    if base := _base_in(files, "gcsfs.core"):
        files.__class__ = _trying_once(type(files), base)
    if _base_in(files, "fsspec.implementations.sftp"):
        files.ftp.get_channel().settimeout(_SILENCE)
        weakref.finalize(files, files.client.close).atexit = False  # a logger may still deliver at exit
    return files, str(root)


def is_refusal(error: Exception) -> bool:
    """Whether the store turned the credentials down, in whichever way its client says so."""
    status = next((code for name in ("status", "status_code", "code") if (code := getattr(error, name, None))), None)
    return (
        isinstance(error, PermissionError)
        or status == 403
        or (status == 401 and "Invalid Credentials" not in str(error))  # which is how GCS calls a token that ran out
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))  # gcsfs
        or _base_in(error, "paramiko", "AuthenticationException") is not None
        or (_base_in(error, "ftplib") is not None and str(error).startswith("530"))
    )


def _base_in(value: object, module: str, name: str = "") -> type | None:
    """Find a class of a package that need not be installed among those of a value."""
    classes = type(value).__mro__
    return next((cls for cls in classes if cls.__module__.startswith(module) and name in ("", cls.__name__)), None)


def _trying_once(cls: type, base: type) -> type:
    """Take gcsfs's retries off, which draw from Python's global generator. It reads ``retries`` only on import."""
    methods = {name: getattr(base, name, None) for name in _GCS_RETRIED}
    bare = {name: inner for name, method in methods.items() if (inner := getattr(method, "__wrapped__", None))}
    once = type(base.__name__, (base,), bare)
    return once if cls is base else type(cls.__name__, (cls, once), {})
