"""The text of Orbax's errors, which is the only place where it says why a write failed."""

import errno
import sys

import pytest

from onward.checkpoint.draft import os_error_code
from tests.support import finish, start

# The limit on a file's size would hit pytest's own files too, so it is set in another process.
WRITE_TOO_MUCH = """
import pathlib, resource, sys
import numpy as np
from onward.checkpoint.orbax_store import start_writing

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    start_writing(pathlib.Path(sys.argv[1]), {"0": np.random.default_rng(0).normal(size=100_000)})()
except Exception as error:
    print(error)
"""


def test_orbax_names_the_code_of_a_write_that_the_kernel_refuses(tmp_path):
    message, _ = finish(start(sys.executable, "-c", WRITE_TOO_MUCH, tmp_path))
    assert os_error_code(ValueError(message)) == errno.EFBIG, message


def test_pythons_own_errors_give_their_code_and_others_give_none():
    assert os_error_code(OSError(errno.ENOSPC, "No space left on device")) == errno.ENOSPC
    assert os_error_code(ValueError("no code in here")) is None


LOG_AFTER_A_FAILURE = """
import logging, pathlib, sys
import numpy as np, tensorstore
from onward.checkpoint.orbax_store import start_writing

try:
    start_writing(pathlib.Path(sys.argv[1]), {"0": np.ones(0)})()  # Orbax refuses an empty array.
except ValueError as error:
    logging.getLogger("asyncio").error("An echo", exc_info=error)
    logging.getLogger("asyncio").error("The user's own", exc_info=ValueError())

# A write of TensorStore that fails while nobody waits for it has no traceback.
pathlib.Path(sys.argv[1], "no folder").touch()
store = tensorstore.KvStore.open({"driver": "file", "path": f"{sys.argv[1]}/no folder/"}).result()
logging.getLogger("asyncio").error("An echo", exc_info=store.write("key", b"value").exception())
"""


@pytest.mark.slow
def test_after_a_failed_save_asyncio_repeats_no_error_of_orbax_but_still_logs_others(tmp_path):
    _, err = finish(start(sys.executable, "-c", LOG_AFTER_A_FAILURE, tmp_path))
    assert "The user's own" in err
    assert "An echo" not in err
