"""What `validate` and the composer make of the listeners' options."""

import pytest

from streamgrid import ConfigError
from streamgrid.client.validation import validate
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.schema_fields import fields_of


@pytest.fixture
def check(write):
    def check(**options):
        source = {"uses": "http.listen", "with": {"port": 4318, **options}}
        writing = {"path": "/out.jsonl", "format": "jsonl"}
        sink = {"uses": "file.write", "with": writing, "inputs": ["in"]}
        tasks = {"in": source | {"worker": "a"}, "out": sink | {"worker": "a"}}
        validate(write("p.yaml", {"tasks": tasks}))

    return check


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "logs.example", "127.0.0.1.example"])
def test_a_token_is_needed_off_loopback(check, host):
    with pytest.raises(ConfigError, match="so it needs a token"):
        check(host=host)
    check(host=host, token={"secret": "TOKEN"})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"host": "::1", "token": " "}, "not empty"),
        ({"host": "localhost", "port": 0}, "from 1 to 65535"),
        ({"key_file": "/key.pem"}, "goes with cert_file"),
        ({"cert_file": "cert.pem"}, "relative path"),
    ],
)
def test_bad_options_are_named(check, options, problem):
    with pytest.raises(ConfigError, match=problem):
        check(**options)


@pytest.mark.parametrize(
    ("uses", "label", "typed", "value"),
    [
        ("http.listen", "port *", "4318", 4318),
        ("http.listen", "token", "{secret: TOKEN}", {"secret": "TOKEN"}),
        ("syslog.listen", "protocol", "udp", "udp"),
    ],
)
def test_the_composer_has_forms(uses, label, typed, value, tmp_path):
    fields = {each.label: each for each in fields_of(checker.options_of(uses, tmp_path), ())}
    assert fields[label].read(typed) == value
