"""Imagenette: ten of ImageNet's classes, chosen by fast.ai. Downloaded on first use."""

import tarfile
from http.client import HTTPException, InvalidURL
from pathlib import Path
from urllib.parse import urlsplit

from torchvision.datasets.utils import download_and_extract_archive

from feedline import keys
from feedline.data.sources import folder
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.files import create_once
from feedline.logs import log


@keys.checked
def splits(
    root: Path, classes: list[str] | None, training: bool, url: keys.Text, md5: keys.Text | None
) -> Splits:
    """Download the data if `root` lacks it, and return its splits as data=folder does."""

    def download(into: Path) -> None:
        parts = urlsplit(url)  # a mirror's query may be a signature, which stays out of the log
        name, shown = Path(parts.path).name, f"{parts.scheme}://{parts.hostname}{parts.path}"
        log.warning(f"Downloading {shown} into {root}")  # whichever rank came first
        try:
            download_and_extract_archive(url, into, filename=name, md5=md5, remove_finished=True)
        except InvalidURL:
            raise UserError("data.url is not a valid URL. It may not hold a password.") from None
        except (OSError, HTTPException, RuntimeError, EOFError, tarfile.TarError) as error:
            raise UserError(
                f"Cannot download {shown}: {error}\nTry again, or unpack it yourself and set "
                "data.root to the folder that holds train/ and val/."
            ) from None
        for split in list(into.glob("*/train")) + list(into.glob("*/val")):
            split.rename(into / split.name)  # out of the archive's own folder

    create_once(root, download)
    return folder.splits(root, classes, training)
