from tests.checkpoint.hub_mock import hub  # noqa: F401
from tests.checkpoint.small import scratch_copy, small  # noqa: F401
