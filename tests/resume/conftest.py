import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def own_signing_key(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith("ACCELERATE_")] + ["LOCAL_RANK", "WORLD_SIZE"]:
            patch.delenv(name, raising=False)  # Tests that ran a framework in this process leave these behind.
        yield
