"""The store, the formats kept in it, and the readers of users' data."""

from shardscore.errors import InputError
from shardscore.settings import redact, store_location
from shardscore.storage.folder import FolderStore
from shardscore.storage.store import Location, Store


def open_store(location: Location = None) -> Store:
    """Open a folder or an s3:// URL; by default, the one that the environment names."""
    location = store_location(location)
    store: Store
    if location.startswith("s3://"):
        from shardscore.storage.s3 import S3Store

        store = S3Store(location)
    elif "://" in location:
        raise InputError(f"The store must be a folder or an s3:// URL, not {redact(location)}.")
    else:
        store = FolderStore(location)
    store.check_format()
    return store
