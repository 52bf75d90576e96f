"""Environment variables that hold for a while."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

NO_INSTANCE_ROLES = "AWS_EC2_METADATA_DISABLED"


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def without_instance_roles() -> dict[str, str]:
    """Keeps the S3 client from asking a metadata address for credentials, unless the user has said that it may."""
    return {NO_INSTANCE_ROLES: os.environ.get(NO_INSTANCE_ROLES, "true")}
