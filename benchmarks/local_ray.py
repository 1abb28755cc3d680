"""A Ray instance that stays on this machine."""

import contextlib
import os
import site
import tempfile
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_ray(**options):
    """Start Ray on loopback and yield its context. Ray reads its settings at import, so enter this first."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file, Ray asks the clouds' metadata services where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps the node's address on loopback, on Linux too.
            "RAY_enable_metrics_collection": "0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            try:
                yield ray.init("local", include_dashboard=False, num_gpus=0, _temp_dir=home, **options)
            finally:
                ray.shutdown()
