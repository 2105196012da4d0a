import json

import pytest

from torch_unlearn.cli.main import main


@pytest.fixture
def run(capsys):
    def call(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        return json.loads(out) if "--json" in arguments else out + err

    return call
