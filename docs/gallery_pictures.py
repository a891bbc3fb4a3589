"""Tells Sphinx-Gallery where to find the pictures that the examples save."""

import shutil
from pathlib import Path

from sphinx_gallery.scrapers import figure_rst


def saved_pictures(block, block_vars, gallery_conf):
    """Move the pictures that an example has saved into its page of the gallery."""
    folder, paths = Path(block_vars["src_file"]).parent, []
    for picture in sorted([*folder.glob("*.png"), *folder.glob("*.svg")]):
        paths.append(Path(next(block_vars["image_path_iterator"])).with_suffix(picture.suffix))
        shutil.move(picture, paths[-1])
    return figure_rst(list(map(str, paths)), gallery_conf["src_dir"])
