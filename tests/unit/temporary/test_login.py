import asyncio
import shlex

import pytest

from streamgrid import ConfigError, StreamgridError
from streamgrid.protocol import VERSION
from streamgrid.temporary.ssh import GREETING
from streamgrid.temporary.ssh.login import Login, Ssh, SshOptions

GREET = f"echo {shlex.quote(GREETING.decode())}"


@pytest.fixture
def ssh_that(tmp_path):
    def ssh_that(script, name="ssh", terminal=None):
        (program := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o700)
        return Ssh(Login("host", "me", 2222), SshOptions(str(program), "/opt/sg"), terminal)

    return ssh_that


async def first_line(ssh):
    with ssh:
        async with ssh.session(print) as pipes:
            return (await pipes.read_line()).decode()


async def test_only_openssh_is_given_its_options(ssh_that):
    script = f'echo noise; {GREET}{VERSION}; echo "$@"'
    assert await first_line(ssh_that(script, "rsh")) == "-l me -p 2222 host /opt/sg serve-ssh\n"
    arguments = await first_line(ssh_that(script))
    assert "-oForwardAgent=no" in arguments
    assert "BatchMode" not in arguments


async def test_streamgrid_is_also_sought_where_pip_puts_it(tmp_path):
    (program := tmp_path / ".local/bin/streamgrid").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\n{GREET}{VERSION}; echo "$@"')
    program.chmod(0o700)
    shell = f"""env -i HOME={tmp_path} PATH=/bin:/usr/bin sh -c 'eval "$1"'"""
    assert await first_line(Ssh(Login("host"), SshOptions(shell), None)) == "serve-ssh\n"


async def test_hosts_take_turns_to_prompt(ssh_that, tmp_path):
    script = f"""case "$*" in *BatchMode*) echo Permission denied >&2; exit 255; esac
        mkdir {tmp_path}/prompt && sleep 0.1 && rmdir {tmp_path}/prompt || exit
        {GREET}{VERSION}; echo in"""
    terminal = asyncio.Lock()
    logins = [ssh_that(script, terminal=terminal) for _ in range(2)]
    assert await asyncio.gather(*map(first_line, logins)) == ["in\n", "in\n"]


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo motd >&2; echo no route >&2; exit 255", "^no route$"),
        ("/nowhere/streamgrid", "streamgrid is missing there .*pip install git"),
        ("echo No such command serve-ssh >&2; exit 2", "too old.*PyPI is another project"),
        (f"{GREET}99; cat", f"speaks protocol 99, and this one {VERSION}.*pip install"),
        ("echo This account is not available; exit 1", "account is not available"),
    ],
)
async def test_a_failed_login_says_why(ssh_that, script, complaint):
    with pytest.raises(StreamgridError, match=complaint):
        await first_line(ssh_that(script))


def test_ports_are_a_list_of_ranges():
    assert SshOptions(ports="443, 7-9,8").port_numbers() == (443, 7, 8, 9)
    assert SshOptions(ports="none").port_numbers() == ()
    for text in "0", "9-7", "1-65536", "ssh", "1,":
        with pytest.raises(ConfigError, match="not a list of ports"):
            SshOptions(ports=text).port_numbers()
