import os

import pytest

from streamgrid import ConfigError
from streamgrid.client.place import Place
from streamgrid.temporary.ssh.login import Login

ODD = "/a b/100%25/#?/" + os.fsdecode(b"\xff\n:")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("/a//b/./", Place("/a/b")),
        ("/", Place("/")),
        ("photos", Place("/usr/photos")),
        ("./a:b", Place("/usr/a:b")),
        ("../link/..", Place("/usr/../link/..")),
        ("~/x", Place("/home/me/x")),
        ("office:/a/", Place("/a", worker="office")),
        (f"office:{ODD}", Place(ODD, worker="office")),
        ("ssh://host/", Place("/", login=Login("host"))),
        ("ssh://host/~", Place("~", login=Login("host"))),
        ("ssh://host/~/a/", Place("~/a", login=Login("host"))),
        ("ssh://host/~a", Place("/~a", login=Login("host"))),
        ("ssh://host//~/a", Place("/~/a", login=Login("host"))),
        (f"ssh://me@corp@Host:22{ODD}", Place(ODD, login=Login("Host", "me@corp", 22))),
        ("ssh://[::1]:2/a", Place("/a", login=Login("::1", None, 2))),
    ],
)
def test_a_place_is_read_and_can_be_written_back(text, place, monkeypatch):
    monkeypatch.chdir("/usr")
    monkeypatch.setenv("HOME", "/home/me")
    assert Place.parse(text) == place
    assert Place.parse(str(place)) == place


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "is not a path"),
        ("a\0", "is not a path"),
        ("host:backup", "write host:/PATH for a worker, ssh://host/~/backup to go through ssh"),
        ("host:~/backup", "ssh://host/~/backup"),
        ("me@host:/a", "write ssh://me@host/a"),
        ("[::1]:/a", "write ssh://[::1]/a"),
        ("at 12:30", "write ./at 12:30"),
        ("s3://bucket/a", "WORKER:/path or ssh://host/path"),
        ("ssh://host", "has no path"),
        ("ssh:///a", "has no host"),
        ("ssh://-oProxyCommand=x/a", "begins with a dash"),
        ("ssh://me@-host/a", "begins with a dash"),
        ("ssh://a`b`/a", "cannot be read"),
        ("ssh://host:65536/a", "not from 1 to 65535"),
    ],
)
def test_a_mistake_is_shown_the_right_form(text, advice):
    with pytest.raises(ConfigError) as caught:
        Place.parse(text)
    assert advice in str(caught.value)
