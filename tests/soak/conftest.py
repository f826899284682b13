import pytest

from tests.support.processes import kill_descendants


@pytest.fixture
def agent(new_agent):
    agent = new_agent("dual-socket-8", dev=False)
    yield agent
    # Waiting for jobs to stop would fail: a restarted agent never reports the end of some.
    agent.stop()
    kill_descendants(agent)
