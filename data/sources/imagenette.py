"""Imagenette: ten of ImageNet's classes, chosen by fast.ai. Downloaded on first use."""

from functools import partial
from http.client import HTTPException, InvalidURL
from pathlib import Path
from tarfile import TarError
from urllib.request import Request, urlopen

from torchvision.datasets.utils import check_integrity, extract_archive
from tqdm import tqdm

from feedline import keys
from feedline.censor import without_credentials
from feedline.data.sources import folder
from feedline.data.sources.retries import with_retries
from feedline.data.sources.splits import Splits
from feedline.errors import UserError
from feedline.files import create_once, writing
from feedline.logs import log


@keys.checked
def splits(
    root: Path, classes: list[str] | None, training: bool, url: keys.Text, md5: keys.Text | None
) -> Splits:
    """Download the data if `root` lacks it, and return its splits as data=folder does."""

    def download(into: Path) -> None:
        shown = without_credentials(url)  # a mirror's query may be a signature
        archive = into / Path(shown).name
        log.warning(f"Downloading {shown} into {root}")  # whichever rank came first
        try:
            with_retries(partial(fetch, url, archive))
            if not check_integrity(archive, md5):
                raise ValueError("its checksum is not data.md5")
            extract_archive(archive, into, remove_finished=True)
        except (OSError, HTTPException, RuntimeError, ValueError, EOFError, TarError) as error:
            raise UserError(
                f"Cannot download {shown}: {error}\nTry again, or unpack it yourself and set "
                "data.root to the folder that holds train/ and val/."
            ) from None
        for split in list(into.glob("*/train")) + list(into.glob("*/val")):
            split.rename(into / split.name)  # out of the archive's own folder

    create_once(root, download)
    return folder.splits(root, classes, training)


def fetch(url: str, archive: Path) -> None:
    """Copy the URL to `archive`, in one request."""
    try:
        reply = urlopen(Request(url, headers={"User-Agent": "feedline"}), timeout=60)
    except InvalidURL:
        raise UserError("data.url is not a valid URL. It may not hold a password.") from None
    bar = tqdm(total=reply.length, unit="B", unit_scale=True, disable=None)
    with reply, bar, open(archive, "wb") as file:
        while chunk := reply.read(1 << 20):
            with writing(archive):
                bar.update(file.write(chunk))
    if reply.length:  # what is left of its Content-Length
        raise ConnectionError("the connection ended too soon")
