"""The raw folders of 0.1.0 and 0.2.0."""

from collections.abc import Mapping
from typing import Any


def vouches_for_its_own_tar(receipt: Mapping[str, Any]) -> bool:
    """Their receipts counted the images, and did not list them. They lie in the tar of the receipt's name."""
    return "pictures" not in receipt and bool(receipt.get("images"))
