"""Cloud Storage, for data files, models and exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kithara_lite.errors import UserError


def bucket_filesystem(url: str) -> Any:
    import fsspec

    try:
        return fsspec.filesystem("gs", use_listings_cache=False)
    except ImportError as error:
        raise UserError(f"{url} needs the gcs extra: pip install 'kithara-lite[gcs]'") from error


@contextmanager
def bucket_errors(url: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"There is no {url}. Check the names of the bucket and the folder.") from error
    except Exception as error:  # gcsfs passes on the errors of its HTTP and sign-in libraries
        raise UserError(
            f"Can't use {url}: {error}\nCheck your access, or run `gcloud auth application-default login`."
        ) from error
