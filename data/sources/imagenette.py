"""Imagenette: ten of ImageNet's classes, chosen by fast.ai. Downloaded on first use."""

import tarfile
from http.client import HTTPException
from pathlib import Path

from torchvision.datasets.utils import download_and_extract_archive

from feedline import keys
from feedline.data.sources import folder
from feedline.data.sources.index import Files
from feedline.errors import UserError
from feedline.files import create_once
from feedline.logs import log


@keys.checked
def splits(
    root: Path, classes: list[str] | None, training: bool, url: keys.Text, md5: keys.Text | None
) -> dict[str, Files]:
    def download(into: Path) -> None:
        log.warning(f"Downloading {url} into {root}")  # whichever rank came first
        try:
            download_and_extract_archive(url, into, md5=md5, remove_finished=True)
        except (OSError, HTTPException, RuntimeError, EOFError, tarfile.TarError) as error:
            raise UserError(
                f"Cannot download {url}: {error}\nTry again, or unpack it yourself and set "
                "data.root to the folder that holds train/ and val/."
            ) from error
        for split in list(into.glob("*/train")) + list(into.glob("*/val")):
            split.rename(into / split.name)  # out of the archive's own folder

    create_once(root, download)
    return folder.splits(root, classes, training)
