from tests.support.storage_fixtures import *  # noqa: F403
