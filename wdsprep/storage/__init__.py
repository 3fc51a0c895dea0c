"""Where bytes come from and go to: local disks, HTTP servers and object stores."""

from wdsprep.storage.addresses import is_url
from wdsprep.storage.output.folder import Folder
from wdsprep.storage.output.local import LocalFolder


def open_folder(location: str) -> Folder:
    location = location.removeprefix("file://")
    if not is_url(location):
        return LocalFolder(location)
    from wdsprep.storage.objects.clients import S3_PROTOCOLS
    from wdsprep.storage.output.object_folder import ObjectFolder
    from wdsprep.storage.output.s3 import S3Folder

    if location.partition("://")[0] in S3_PROTOCOLS:
        return S3Folder(location)
    return ObjectFolder(location)
