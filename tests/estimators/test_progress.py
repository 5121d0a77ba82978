"""A fit shows its progress in a real terminal and a real notebook kernel."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

FIT = (
    "import hashweave as hw; hw.Classifier(epochs=2, device='cpu').fit({'a': ['x', 'y'] * 300}, [0, 1] * 300)"
)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_in_a_terminal():
    screen, terminal = os.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "150", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", FIT], stderr=terminal, env=variables) as child:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # which is how a terminal ends
            while True:
                shown += os.read(screen, 4096)
    assert child.returncode == 0
    assert b" rows" in shown and b"AUC 1.0000" in shown


@pytest.mark.slow
def test_in_a_notebook():
    manager = pytest.importorskip("jupyter_client.manager")
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    messages = []
    with manager.run_kernel(env=variables) as kernel:
        reply = kernel.execute_interactive(FIT + ";", output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok"
    kinds = [message["msg_type"] for message in messages]
    assert (kinds.count("display_data"), kinds.count("stream")) == (1, 0)
    last = [message for message in messages if message["msg_type"] == "update_display_data"][-1]
    assert "AUC 1.0000" in last["content"]["data"]["text/html"]
