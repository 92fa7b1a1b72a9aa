"""Contact sheets over the status port."""

import json

from support.servers import running_server, wait_until
from support.status import get, status_port
from support.toys import config_of, numbers


def test_a_sheet_is_made_under_a_tmpdir_that_is_longer_than_a_sockets_address(tmp_path):
    (folder := tmp_path / ("t" * 120)).mkdir()
    config = {**config_of(numbers(12)), "server": {"status_port": 0}}
    with running_server(config, tmp_path, env={"TMPDIR": str(folder)}) as server:
        port = status_port(server)
        wait_until(lambda: get(port, "/sheet.json?dataset=train").status == 200)
        assert len(json.loads(get(port, "/sheet.json?dataset=train").text)["cells"]) == 12
