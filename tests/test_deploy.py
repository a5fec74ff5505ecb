"""`fedx deploy`, as far as it needs no network."""

import os
import re
import signal
import ssl
import subprocess
import sys
import time
import tomllib
from unittest.mock import Mock

import psutil
import pytest
from flwr.supercore.run import RunStatus
from typer.testing import CliRunner

from benchmarks.deployment_network import wait_for
from fedx_flower.cli import app
from fedx_flower.deploy import runs, supervisor
from fedx_flower.deploy.address import Address
from fedx_flower.deploy.control import app_bundle
from fedx_flower.deploy.folders import Folder
from fedx_flower.deploy.plan import Plan, run_settings
from fedx_flower.deploy.server import tend
from fedx_flower.errors import FedXError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def deploy(*words):
    return CliRunner().invoke(app, ["deploy", *map(str, words)], catch_exceptions=False)


@pytest.fixture
def server(tmp_path):
    assert deploy("init", "fl.example.org", "north", "south").exit_code == 0
    return Folder(tmp_path / "deployment/server")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("FL.example.org.", "fl.example.org:8443"),
        (" https://fl.example.org:443/ ", "fl.example.org:443"),
        ("192.0.2.7:9000", "192.0.2.7:9000"),
        ("2001:db8::7", "[2001:db8::7]:8443"),
        ("[2001:DB8:0::7]:9000", "[2001:db8::7]:9000"),
        ("tromsø.example", "xn--troms-zua.example:8443"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert str(Address.parse(typed)) == meant


@pytest.mark.parametrize(
    "typed",
    [
        *["", "0.0.0.0", "::", "a:0", "a:70000", "a:port", "http://a", "a/b", "me@a", "a b"],
        *["192.0.2.300", "a;b", "$(a)", "-a", "a\nb", "a..b"],
    ],
)
def test_other_addresses_are_refused(typed):
    with pytest.raises(FedXError, match="no address"):
        Address.parse(typed)


def test_each_folder_has_only_its_own_secret_and_is_private(tmp_path):
    old = os.umask(0)
    try:
        deploy("init", "192.0.2.7", "north", "south")
    finally:
        os.umask(old)
    root = tmp_path / "deployment"
    secrets = {str(p.relative_to(root)): v for p, v in contents(root).items() if b"PRIVATE" in v}
    assert set(secrets) == {"server/server.key", "sites/north/node.key", "sites/south/node.key"}
    assert len(set(secrets.values())) == 3
    assert b"south" not in b"".join(contents(root / "sites/north").values())
    for path in root, *root.rglob("*"):
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("host", ["fl.example.org", "192.0.2.7", "2001:db8::7"])
def test_a_site_trusts_its_own_server_only(host):
    for out in "ours", "theirs":
        deploy("init", host, "north", "--out", out)

    def shake_hands(server, name):
        serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        serving.load_cert_chain(f"{server}/server/server.crt", f"{server}/server/server.key")
        dialling = ssl.create_default_context(cafile="ours/sites/north/ca.crt")
        dialling.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = dialling.wrap_bio(down, up, server_hostname=name)
        for end in client, serving.wrap_bio(up, down, server_side=True):
            with pytest.raises(ssl.SSLWantReadError):
                end.do_handshake()
        client.do_handshake()

    shake_hands("ours", host)
    for server, name in ("theirs", host), ("ours", "other.example.org"):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(server, name)


def test_names_stay_text(tmp_path):
    names = ["Tromsø", "O'Higgins 2", '$(touch x); "%n" @port', "a: [b] #c"]
    assert deploy("init", "a", *names).exit_code == 0
    deploy("init", "a", *"wxyz", "--out", "plain")
    for name, plain in zip(names, "wxyz", strict=True):
        folder = tmp_path / "deployment/sites" / name
        assert Folder(folder).read().name == name
        for file in "compose.yaml", "fedx-site.service":
            texts = [(at / file).read_text() for at in (folder, tmp_path / "plain/sites" / plain)]
            assert len({re.sub("fedx-[0-9a-f]{6}-", "", text) for text in texts}) == 1
            assert (texts[0] == texts[1]) == (file != "compose.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "north", "North"], "already a site"),
        (["a", "north", "../up"], "cannot be a site's name"),
        (["a", "north", "a/b"], "no comma or slash"),
        (["a", "north,south"], "spaces between sites"),
        (["a", "north", " "], "cannot be a site's name"),
        (["a", "north", "--preset", "eurosatt"], "nearest valid one is eurosat"),
        (["a", "north", "--out", "."], "never overwritten"),
    ],
)
def test_a_refused_init_leaves_nothing(tmp_path, words, message):
    done = deploy("init", *words)
    assert (done.exit_code, message in done.output) == (1, True)
    assert not list(tmp_path.iterdir())


def test_sites_are_added_and_revoked_while_the_server_is_down(server):
    old = server.server().sites[0]
    assert "holds as soon as" in deploy("revoke", "NORTH", "--folder", server.path).output
    assert deploy("add", "north", "--folder", server.path).exit_code == 0
    south, north = server.server().sites
    assert (south.name, north.name) == ("south", "north")
    assert north.number == Folder(server.path / "sites/north").read().number == 2
    assert north.public_key != old.public_key


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", "South"], "already a site"),
        (["add", "west", "--out", "deployment/sites/north"], "never overwritten"),
        (["revoke", "west"], "The sites are: north, south"),
        (["status"], "not running"),
        (["health"], "not running"),
        (["run"], "ln -s"),
        (["run", "--set", "clients=5"], "each site is a client"),
        (["run", "--set", "prune.rat=0.5"], "prune.rate"),
        (["run", "--resume"], "takes --out"),
        (["run", "--resume", "--out", "absent"], "no run to resume"),
        (["run", "--set", "data.path=.", "--out", "deployment"], "never overwrites"),
        (["run", "--folder", "deployment/sites/north"], "a site's folder"),
        (["start", "--folder", "deployment/sites/north"], "ln -s"),
        (["status", "--folder", "deployment"], "has no deployment.toml"),
    ],
)
def test_a_refused_verb_says_why_and_changes_nothing(server, tmp_path, words, message):
    before = contents(tmp_path)
    done = deploy(words[0], "--folder", server.path, *words[1:])
    assert (done.exit_code, message in done.output) == (1, True)
    assert {p: v for p, v in contents(tmp_path).items() if p.suffix != ".lock"} == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("version = 1", "version = 2", "format version 2"), ("8443", "0", "address.port")],
)
def test_a_newer_or_damaged_folder_is_refused(server, old, new, message):
    file = server.path / "deployment.toml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(FedXError, match=message):
        server.read()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("deployment.toml", "#" * (2**20 + 1), "too large"),
        ("deployment.toml", "sites = " + "[" * 3000 + "]" * 3000, "nested too deeply"),
        ("ca.crt", "A" * (2**20 + 1), "too large"),
    ],
    ids=["large manifest", "nested manifest", "large certificate"],
)
def test_a_file_over_a_limit_is_refused(server, name, content, message):
    (server.path / name).write_text(content)
    result = deploy("add", "west", "--folder", server.path)
    assert (result.exit_code, name in result.stderr, message in result.stderr) == (1, True, True)
    assert not (server.path / "sites/west").exists()


def test_refusals_and_a_stopped_server_need_neither_flower_nor_torch(server, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/settings.toml").touch()
    code = """if True:
        import sys
        from fedx_flower.cli import app
        for words in sys.argv[1:]:
            app(["deploy", *words.split(), "--folder=deployment/server"], standalone_mode=False)
        assert "flwr" not in sys.modules
        import fedx_flower.cli.deploy_views, fedx_flower.deploy.server
        assert "torch" not in sys.modules
    """
    refused = {
        "run --set data.path=old --out old": "never overwrites",
        "run --resume --out old --set seed=1": "seed was 0 and is 1",
        "start --data absent": "absent does not exist",
        "status": "not running",
    }
    done = subprocess.run(
        [sys.executable, "-c", code, *refused, "add west"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stderr.splitlines(), refused.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    ("written", "warned"),
    [("clients = 5", True), ('data.partition = "iid"', True), ("clients = 2", False)],
)
def test_a_setting_that_the_deployment_overrules_is_named(server, written, warned):
    (server.path / "settings.toml").write_text(written)
    warnings = []
    assert run_settings(server, None, {"data.path": "."}, warnings.append).clients == 2
    assert [line.startswith(written.replace('"', "")) for line in warnings] == [True] * warned


@pytest.mark.parametrize("source", [None, "eurosat-paper", "bigearthnet"])
def test_a_runs_settings_reach_the_apps_unchanged(server, source):
    tiles = server.path / 'it\'s "my" tiles, ø'
    tiles.mkdir()
    overrides = {"data.path": str(tiles), "wire.budget": "80kB", "data.bands": "blue,red"}
    settings = run_settings(server, source, overrides, pytest.fail)
    assert (settings.clients, settings.data_partition, settings.data_path) == (2, "site", tiles)
    assert settings.model_name == "resnet18"
    plan = Plan(settings=settings.as_keys(), out=tiles, nodes=[2**64 - 1])
    arrived = Plan.of({"plan": plan.model_dump_json()})
    assert (arrived, arrived.checked_settings()) == (plan, settings)


def test_the_settings_file_names_no_path_of_the_machine_that_wrote_it(tmp_path):
    (tmp_path / "mine.toml").write_text('data.name = "folder"\ndata.path = "x"\nseed = 3\n')
    deploy("init", "a", "north", "--preset", "mine.toml")
    assert tomllib.loads((tmp_path / "deployment/server/settings.toml").read_text()) == {"seed": 3}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_does_not_write_into_the_services_folder(server):
    os.chown(server.path, 1000, 1000)
    assert "sudo -u '#1000'" in deploy("revoke", "north", "--folder", server.path).output
    assert len(server.server().sites) == 2


GOING, STOPPED = RunStatus("running", "", ""), RunStatus("finished", "stopped", "")
KILLED = RunStatus("finished", "failed", "No heartbeat received from the task")
BAD_DATA = RunStatus("finished", "failed", "ServerApp failed with exception: No tiles.")
LINK_DOWN = RunStatus("finished", "failed", f"ServerApp failed with exception: {runs.LINK_FAILED}")


@pytest.mark.parametrize(
    ("history", "after_restart", "done"),
    [
        ([GOING], True, ["start", "stop"]),
        ([GOING], False, []),
        ([KILLED, STOPPED], False, ["start"]),
        ([LINK_DOWN], False, ["start"]),
        ([KILLED] * runs.MOST_CRASHES, False, ["start"]),  # of other runs
        ([BAD_DATA], True, []),
        ([STOPPED, KILLED], True, []),
        ([], True, []),
    ],
)
def test_only_a_run_that_was_cut_off_is_taken_up(server, history, after_restart, done):
    config = {"plan": Plan(settings={}, out=server.path / "run", nodes=[7]).model_dump_json()}
    control = Mock(folder=server)
    control.runs.return_value = [Mock(status=s, override_config=config) for s in history]
    runs.take_up(control, after_restart=after_restart)
    assert [name for name, _, _ in control.method_calls if name != "runs"] == done


@pytest.mark.parametrize(("progresses", "starts"), [(True, 9), (False, runs.MOST_CRASHES - 1)])
def test_only_crashes_with_no_round_between_them_add_up(server, progresses, starts):
    def crashes_again(plan, _series=None):
        crashed = Mock(status=KILLED, override_config={"plan": plan.model_dump_json()})
        control.runs.return_value = [crashed]
        with (server.path / "rounds.jsonl").open("a") as file:
            file.write('{"round": 1}\n' * progresses)

    control = Mock(folder=server, start=Mock(side_effect=crashes_again))
    crashes_again(Plan(settings={}, out=server.path, nodes=[7]))
    for _ in range(9):
        runs.take_up(control)
    assert control.start.call_count == starts


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("{}", "completed"), ('{"failure": "At chance."}', "failed: At chance.")],
)
def test_a_finished_run_has_the_state_of_its_summary(tmp_path, summary, expected):
    (tmp_path / "summary.json").write_text(summary)
    config = {"plan": Plan(settings={}, out=tmp_path, nodes=[7]).model_dump_json()}
    assert runs.state_of(Mock(status=KILLED, override_config=config)) == expected


def test_runs_move_with_the_servers_folder(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for out, moved in (old / "runs/a", new / "runs/a"), (tmp_path / "b", tmp_path / "b"):
        assert Plan(settings={}, out=out, nodes=[]).at(old).at(new).out == moved


@pytest.mark.parametrize(("revoked", "lacks"), [({9: "x"}, False), ({8: "x", 9: "y"}, True)])
def test_a_run_that_revoking_leaves_without_a_quorum_is_noticed(tmp_path, revoked, lacks):
    config = {
        "plan": Plan(settings={"clients": 3}, out=tmp_path, nodes=[7, 8, 9]).model_dump_json()
    }
    going = Mock(status=GOING, override_config=config)
    assert runs.lacks_quorum(Mock(runs=lambda: [going], revoked=lambda: revoked)) is lacks


def test_a_typo_in_the_list_of_sites_does_not_end_the_server(server, caplog):
    (server.path / "deployment.toml").write_text("sites = [")
    tend(Mock(folder=server, register_sites=server.server, runs=list))
    assert "stay as they were" in caplog.text


def test_a_link_to_the_tiles_is_read_by_its_targets_name(server, tmp_path):
    (tmp_path / "labels.csv").touch()
    (server.path / "data").symlink_to(tmp_path / "labels.csv")
    assert server.data(None).suffix == ".csv"


def test_the_bundle_is_small():
    assert len(app_bundle()) < 1000


def test_a_site_needs_no_simulation_extra():
    extras = "{'ray', 'captum', 'matplotlib'}"
    code = f"import sys, fedx_flower.deploy.client_app; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_folder_is_served_once_and_made_private_again(server):
    key = server.path / "server.key"
    key.chmod(0o644)
    with supervisor.claim(server), pytest.raises(FedXError, match="already running"):
        supervisor.claim(server)
    assert key.stat().st_mode & 0o777 == 0o600


def test_a_program_that_ends_or_falls_silent_is_started_again(server, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(supervisor, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_SECONDS", 0.1)
    lives, children = iter(["exit 3", "sleep 60", "sleep 60"]), set()

    def silent():
        children.update(psutil.Process().children(recursive=True))
        raise supervisor.Unreachable("No answer.")

    def launch(programs):
        script = next(lives)
        programs.start("It", "sh", "-c", script)
        return silent if script != "exit 3" else lambda: None

    before, began = set(psutil.Process().children(recursive=True)), time.monotonic()
    with pytest.raises(StopIteration):
        supervisor.keep_up(server, launch, grace=0)
    assert time.monotonic() - began < 30
    assert len(children - before) >= 4
    assert not any(map(is_alive, children - before))
    assert not supervisor.is_healthy(server)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_programs_end_with_a_supervisor_that_is_killed(server):
    code = """
import pathlib, time
from fedx_flower.deploy.supervisor import Folder, Programs
with Programs(Folder(pathlib.Path.cwd()), 0) as programs:
    programs.start("It", "sh", "-c", "sleep 60 & echo; wait")
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert len(children) == 3
    wait_for(lambda: not any(map(is_alive, children)), 10, "the programs' end")
