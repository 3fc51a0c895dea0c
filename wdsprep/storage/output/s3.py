"""What S3 offers beyond fsspec's common ground: conditional deletes, and a list of unfinished uploads."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from wdsprep.storage.objects.faults import http_status
from wdsprep.storage.output.object_folder import ObjectFolder


def _call(filesystem: Any, method: str, path: str, **parameters: str) -> Any:
    bucket, key, _ = filesystem.split_path(path)
    return filesystem.call_s3(method, Bucket=bucket, Key=key, **parameters)


class S3Folder(ObjectFolder):
    def _info(self, name: str) -> Mapping[str, Any] | None:
        """One request. For a name that is not there, s3fs would go on to look for a directory."""
        with contextlib.suppress(FileNotFoundError):
            head = self._ask("look-up", name, lambda filesystem, path: _call(filesystem, "head_object", path))
            return {"size": head["ContentLength"], "ETag": head.get("ETag", "*")}
        return None

    def remove_if(self, name: str, is_due: Callable[[], bool]) -> bool:
        info = self._info(name)
        if not (info and is_due()):
            return False

        def delete(filesystem: Any, path: str) -> bool:
            try:
                _call(filesystem, "delete_object", path, IfMatch=info["ETag"])
            except Exception as error:
                status = http_status(error)
                if status in (404, 412):
                    return False
                if status not in (400, 501) and type(error).__name__ != "ParamValidationError":
                    raise
                filesystem.rm_file(path)  # the store, or an older botocore, has no conditional deletes
            return True

        return self._ask("removal", name, delete)

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        def abort(filesystem: Any, path: str) -> None:
            bucket, key, _ = filesystem.split_path(path)
            prefix, markers = f"{key}/".lstrip("/"), dict[str, str]()
            while True:
                page = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **markers)
                for upload in page.get("Uploads", []):
                    if is_abandoned(upload["Key"].removeprefix(prefix)):
                        with contextlib.suppress(FileNotFoundError):
                            place = f"{bucket}/{upload['Key']}"
                            _call(filesystem, "abort_multipart_upload", place, UploadId=upload["UploadId"])
                if not page.get("IsTruncated"):
                    return
                markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

        with contextlib.suppress(OSError):  # this needs a right of its own, and the dataset is sound without it
            self._ask("clean-up", "", abort)
