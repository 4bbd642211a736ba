"""schemathesis derives requests, valid and not, from the OpenAPI document."""

import pytest
import schemathesis
from hypothesis import Phase, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.server import serve


@pytest.fixture(scope="module")
def served():
    limits = "--max-body-bytes=1MB", "--max-result-bytes=1MB", "--max-work-seconds=0.01"
    with serve(*limits) as url:
        config = schemathesis.Config.from_dict({"phases": {"coverage": {"enabled": False}}})
        yield schemathesis.openapi.from_url(f"{url}/openapi.json", config=config)


schema = schemathesis.pytest.from_fixture("served")


@schema.parametrize()
@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
def test_no_request_meets_a_server_error(case):
    reply = case.call()
    if reply.status_code != 504:  # A tiny timeout_ms earns that.
        case.validate_response(reply, checks=[not_a_server_error, response_schema_conformance])
