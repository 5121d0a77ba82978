"""URLs, against a MinIO server that these tests start on 127.0.0.1."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet
import pytest

import hashweave as hw
from hashweave.errors import InputError
from hashweave.io.files import replacing
from hashweave.paths import as_path
from hashweave.training.trainer import Trainer
from tests.cli.support import saved, write_log
from tests.support import ROOT

MINIO = shutil.which("minio", path=f"{ROOT / 'build/s3/bin'}{os.pathsep}{os.environ['PATH']}")
USER = "dummy-user"
SECRET = "dummy/secret"
QUICK = "--budget 20kB --epochs 2 --batch-size 64 --device cpu"


def wait_for(server, port):
    """Return the server's file system once it has made a bucket."""
    for _ in range(300):
        assert server.poll() is None, "MinIO has stopped"
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            store, _ = pyarrow.fs.FileSystem.from_uri("s3://bucket?allow_bucket_creation=true")
            store.create_dir("bucket")
            return store
        except OSError:
            time.sleep(0.1)
    pytest.fail("MinIO did not start")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if MINIO is None:
        pytest.skip("needs MinIO, which `make s3-server` installs")
    folder = tmp_path_factory.mktemp("s3")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(folder)}
    command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with pytest.MonkeyPatch.context() as patch, subprocess.Popen(command, env=environment) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", USER)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", str(folder / "none"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "none"))
        try:
            yield wait_for(server, port)
        finally:
            server.kill()


def put(s3, key, content):
    with s3.open_output_stream(f"bucket/{key}", compression=None) as file:
        file.write(content)


def get(s3, key):
    with s3.open_input_file(f"bucket/{key}") as file:
        return file.read()


def names(s3, folder):
    return sorted(info.base_name for info in s3.get_file_info(pyarrow.fs.FileSelector(f"bucket/{folder}")))


@pytest.mark.plots
def test_a_store_gives_what_a_disk_does(hashweave, s3):
    write_log("log.csv", 400, 0)
    table = pyarrow.csv.read_csv("log.csv")
    for folder in ("logs/shop=007", "logs/shop=a%2Fb c", "logs/_temporary"):
        Path(folder).mkdir(parents=True)
        Path(folder, "day_2.csv.gz").write_bytes(gzip.compress(Path("log.csv").read_bytes()))
        pyarrow.parquet.write_table(table, f"{folder}/day_10.parquet")
    Path("logs/_SUCCESS").touch()
    Path("valid.jsonl").write_text("\n".join(json.dumps(row | {"shop": "007"}) for row in table.to_pylist()))
    for path in filter(Path.is_file, Path().rglob("*")):
        put(s3, path, path.read_bytes())
    printed = []
    for root in ("", "s3://bucket/"):
        hashweave(f"train {root}logs --valid {root}valid.jsonl --out {root}m {QUICK}")
        commands = [f"predict {root}m {root}logs/**/day_?.c*", f"evaluate {root}m {root}logs/*/*.parquet"]
        commands += [f"inspect {root}m", f"inspect {root}logs/"]
        printed.append([hashweave(command).removeprefix(root) for command in commands])
    assert printed[0] == printed[1]
    assert len(printed[0][0].split()) == 800
    assert names(s3, "m") == sorted(os.listdir("m"))
    assert "already holds a model" in hashweave("train log.csv --out s3://bucket/m", fails=True)
    hashweave("predict m s3://bucket/logs/**/day_2.csv.gz --out s3://bucket/new/scores.txt")
    assert get(s3, "new/scores.txt").decode() == printed[0][0]


def test_a_training_resumes_and_goes_on_without_a_trace_of_its_secrets(hashweave, s3, monkeypatch):
    write_log("log.csv", 600, 0)
    put(s3, "resumed.csv", Path("log.csv").read_bytes())
    log, first, second = (
        f"s3://{USER}:{SECRET}@bucket/{key}?region=us-east-1" for key in ("resumed.csv", "first", "second")
    )
    hashweave(f"train log.csv --out first {QUICK}")
    hashweave(f"train log.csv --out second --init-from first {QUICK}")
    traces = hashweave(f"train {log} --out {first} {QUICK}") + hashweave.notes
    command = f"train {log} --out {second} --init-from {first} --checkpoint-every 3 --resume {QUICK}"
    train_step = Trainer.train_step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "train_step", lambda self, batch: train_step(self, batch) if self.step < 4 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            hashweave(command)
    traces += get(s3, "second/checkpoint.safetensors").decode("latin-1")
    traces += hashweave(command) + hashweave.notes + get(s3, "second/model.json").decode()
    assert "resuming after step 3" in hashweave.notes
    assert json.loads(get(s3, "second/model.json"))["weights_sha256"] == saved("second")["weights_sha256"]
    assert "already holds the model of this training" in hashweave(command)
    traces += hashweave(f"train {log} --out {first} --out {second}", fails=True)
    assert '"s3://bucket/first"' in traces
    assert "dummy" not in traces
    assert "region" not in traces


def test_the_classifier_fits_saves_and_loads(s3):
    put(s3, "cities.csv", b"city,sold\n" + b"Oslo,0\nRome,1\n" * 100)
    model = hw.Classifier(model="linear", budget="10kB", device="cpu").fit("s3://bucket/cities.csv", "sold")
    model.save("s3://bucket/cities")
    rows = {"city": ["Rome", "Oslo"]}
    assert hw.Classifier.load("s3://bucket/cities").predict(rows).tolist() == [1, 0]
    assert hw.load("s3://bucket/cities").predict(rows).tolist() == model.predict_proba(rows)[:, 1].tolist()


def test_a_delta_table_gives_its_live_files(hashweave, s3):
    for name in ("old", "new"):
        put(s3, f"delta/{name}", f"label,{name}\n1,a\n".encode())
    actions = [{"metaData": {"partitionColumns": [], "configuration": {}}}, {"add": {"path": "new"}}]
    put(s3, f"delta/_delta_log/{0:020}.json", "\n".join(map(json.dumps, actions)).encode())
    assert hashweave("inspect s3://bucket/delta").startswith("s3://bucket/delta/new: text with commas\n")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_upload_that_fails_leaves_the_earlier_object(s3, error):
    put(s3, "upload/file", b"earlier")
    with pytest.raises(error), replacing(as_path("s3://bucket/upload/file")) as file:
        file.write(b"half")
        raise error
    del file
    assert get(s3, "upload/file") == b"earlier"
    assert names(s3, "upload") == ["file"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect s3://absent/log.csv", "s3://absent/log.csv does not exist"),
        ("inspect s3://bucket/*.tsv", "s3://bucket/*.tsv matches no file"),
        ("evaluate s3://bucket/none log.csv", "s3://bucket/none is not a model: it does not exist"),
        ("train log.csv --out s3://absent/m", "cannot save a model in s3://absent/m. Check the bucket"),
        (
            "inspect s3://dummy:wrong@bucket/log.csv",
            "Check the credentials and the endpoint",
        ),
        ("train log.csv --out s3://dummy:wrong@bucket/m", "Check the bucket and the credentials"),
        ("inspect s3://dummy:wr^ng@bucket/log.csv", "cannot open s3://bucket: "),
    ],
)
def test_errors_name_the_cause_and_no_secret(hashweave, s3, command, cause):
    message = hashweave(command, fails=True)
    assert cause in message
    assert "dummy" not in message


def test_an_unknown_scheme_is_refused():
    with pytest.raises(InputError, match=r"^cannot open s4://bucket: a URL must start with s3://, gs://"):
        hw.load("s4://dummy:secret@bucket/m?token=dummy")


def test_a_file_url_is_a_local_path(hashweave, tmp_path):
    write_log("a log.csv", 300, 0)
    hashweave(f"train {(tmp_path / 'a log.csv').as_uri()} --out {(tmp_path / 'm').as_uri()} {QUICK}")
    assert saved("m")["schema"]["label"] == "label"
