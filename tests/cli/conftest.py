import pytest

from hashweave.cli import main
from hashweave.io import learning_curve


@pytest.fixture
def hashweave(capsys, tmp_path, monkeypatch, request):
    """Runs a command in an empty folder. Returns its stdout, or its stderr if it is meant to fail.

    `notes` is the last command's stderr.
    """
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(learning_curve, "write_plot", lambda *_: None)

    def run(command, fails=False):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        printed = capsys.readouterr()
        run.notes = printed.err
        assert bool(stop.value.code) == fails, printed.err
        return printed.err if fails else printed.out

    return run
