"""After `pip install -e`, cump is on no path that PyInstaller searches."""

import pathlib
from typing import Any

import cump


def pre_find_module_path(api: Any) -> None:
    api.search_dirs = [str(pathlib.Path(cump.__file__).parents[1])]
