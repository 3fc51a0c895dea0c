"""Where bytes come from and go to: local disks, HTTP servers and object stores."""

from wdsprep.storage.folder import Folder
from wdsprep.storage.local import LocalFolder


def open_folder(location: str) -> Folder:
    return LocalFolder(location.removeprefix("file://"))
