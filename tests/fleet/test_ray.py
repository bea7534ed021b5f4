"""`tuner fleet tune` on a real Ray, whose node cannot open the driver's database."""

import json
import signal
import sqlite3
from contextlib import suppress
from unittest.mock import Mock, patch

import pytest
from fleet.ray_cluster import Cluster, needs_ray
from support import kfd
from support.installation import PLUGINS, ROOT, finish, is_alive, until
from support.postgres import free_port

from tuner.core.errors import TunerError
from tuner.core.key import Key

pytestmark = [needs_ray, pytest.mark.slow]

TINY_LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 32,
    "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 32,
    "max_position_embeddings": 16,
}  # fmt: skip
REPEATED = "SELECT id FROM trials WHERE phase = 'search' GROUP BY id, config HAVING count(*) > 1"
# Whatever its card, the timing worker runs `toy` on the CPU, and stops at the gate after step 0.
STAND_IN = """
import os, sys, time
if "tuner.worker.timer" in " ".join(sys.orig_argv):
    sys.argv[1] = "cpu"
    from toy_tunable import Toy
    def run(self, inputs, config, run=Toy.run):
        while config["step"] and os.path.exists(os.environ["GATE"]):
            time.sleep(0.02)
        return run(self, inputs, config)
    Toy.run = run
"""
# A driver whose `ray.kill` loses its race with the actor's handle going out of scope. It stays on
# the cluster, so that nothing else ends the actor.
OUTRUN = """
import time, ray
from tuner.cli import main
ray.kill, ray.shutdown = lambda actor: None, lambda: time.sleep(600)
main()
"""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One node with two MI300X and a Radeon, as far as detection can tell."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "sitecustomize.py").write_text(STAND_IN)
    sysfs = kfd.build(folder / "sys", [kfd.GFX942, kfd.GFX942, kfd.GFX1100])
    paths = f"{folder}:{ROOT}:{PLUGINS}"
    with Cluster(3, TUNER_SYSFS=str(sysfs), PYTHONPATH=paths, GATE=str(folder / "gate")) as cluster:
        cluster.gate = folder / "gate"
        yield cluster


def tune(cluster, site, *arguments):
    return site.spawn("-m", "tuner", "fleet", "tune", "--address", cluster.address, *arguments)


def trials(site):
    with suppress(sqlite3.OperationalError):  # the driver has yet to make the database
        return site.sql("SELECT number, id, config FROM trials")
    return []


def test_a_model_is_tuned_into_a_sqlite_home_though_an_actor_is_killed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    model = ["--model", tmp_path, "--max-num-seqs", "1", "--max-num-batched-tokens", "1"]
    # No host has GPUs of these numbers, so both actors find the CPU.
    with Cluster(2, CUDA_VISIBLE_DEVICES="98,99") as cluster:
        site = cluster.driver(tmp_path / "home")
        site.configure(trials=2)
        driver = tune(cluster, site, *model)
        until(lambda: len({job for _, job, _ in trials(site)}) >= 2 or driver.poll() is not None)
        before, (victim, _) = trials(site), cluster.actors()
        workers = victim.children()
        victim.kill()
        done = finish(driver)

        assert "actors: 2 on cpu; 4 shapes to tune" in done.stderr and "[4/4]" in done.stderr
        assert done.stderr.count("was lost") == 1
        assert ["cpu", "all", "4/4"] in [line.split()[:3] for line in done.stdout.splitlines()]
        assert {row["source"] for row in site.json("plan", *model)} == {"tuned"}
        assert set(before) < set(trials(site)) and site.sql(REPEATED) == []
        assert site.sql("SELECT DISTINCT state, round FROM jobs") == [("done", 1)]
        assert not (cluster.home / "tuner.db").exists()
        until(lambda: not any(map(is_alive, workers)))
        until(lambda: cluster.actors() == cluster.timers() == [])


def test_each_target_is_tuned_on_one_card_whose_next_actor_goes_on(mixed, server, tmp_path):
    url = server.new_database(by_file=True)
    site = mixed.driver(tmp_path / "home", TUNER_DATABASE_URL=url)
    site.run("list")
    mixed.gate.touch()
    driver = tune(mixed, site, "toy", "m=4", "n=1", "--json")
    until(lambda: len(server.sql(url, "SELECT 1 FROM trials")) == 2 or driver.poll() is not None)
    assert not any("sesame" in str(actor.environ()) for actor in mixed.actors())
    busy = mixed.timers()
    for actor in [timer.parent() for timer in busy]:
        actor.kill()
    until(lambda: not any(map(is_alive, busy)))
    mixed.gate.unlink()
    done = finish(driver)

    assert "actors: 1 on gfx1100:70, 2 on gfx942:304" in done.stderr
    assert done.stderr.count("was lost") == 2 and "sesame" not in done.stderr
    winners = {row["target"]: row["config"] for row in json.loads(done.stdout)}
    assert winners == {"gfx942:304": {"step": 2}, "gfx1100:70": {"step": 2}}
    # If its card's next actor is slow to start, a job moves to the twin card and is timed anew.
    searched_where_audited = """
        SELECT count(*), count(DISTINCT config) FROM trials WHERE phase = 'search'
        AND (id, card) IN (SELECT id, card FROM trials WHERE phase = 'audit') GROUP BY card
    """
    assert server.sql(url, searched_where_audited) == [(3, 3), (3, 3)]
    assert site.json("lookup toy m=4 n=1 --target gfx1100:70")["source"] == "tuned"


def test_a_target_is_not_given_up_while_an_actor_starts_on_a_card_yet_unknown():
    """Two lost actors may come back on each other's cards. Ray cannot be made to do that."""
    from tuner.fleet.actor import ActorInfo
    from tuner.fleet.driver import Driver

    instinct, radeon = (Key(each, "toy", "{}", "", "") for each in ("gfx942:304", "gfx1100:70"))
    driver = Driver(Mock(), None, 2, print)
    for slot in driver._slots:
        slot.info = ActorInfo("card", [instinct], {})

    def come_up(*_, **__):
        driver._require_actors_for([radeon])
        return ActorInfo("card", [instinct], {})

    with patch("tuner.fleet.driver.ray", get=come_up):
        driver._slots[0].start_actor()
    with pytest.raises(TunerError, match="no actor is left for gfx1100:70"):
        driver._require_actors_for([radeon])


def test_an_interrupted_run_gives_everything_back(mixed, tmp_path):
    site = mixed.driver(tmp_path / "home")
    site.configure()
    mixed.gate.touch()
    driver = tune(mixed, site, "toy", "m=4", "n=2", "--gpus", "1")
    until(lambda: trials(site) or driver.poll() is not None)
    assert len(mixed.actors()) == 1
    driver.send_signal(signal.SIGTERM)
    assert "interrupted: 1 shapes are left" in finish(driver, 1).stderr
    assert site.sql("SELECT state, lease FROM jobs") == [("queued", None)]
    until(lambda: mixed.actors() == mixed.timers() == [])
    mixed.gate.unlink()


@pytest.mark.parametrize("signalled", ["driver", "actor"])
def test_an_actor_that_ray_ends_gracefully_does_not_wait_for_its_jobs(mixed, tmp_path, signalled):
    site = mixed.driver(tmp_path / "home")
    site.configure()
    mixed.gate.touch()
    words = f"fleet tune toy m=4 n=3 --gpus 1 --address {mixed.address}"
    driver = site.spawn("-c", OUTRUN, *words.split())
    try:
        until(lambda: trials(site) or driver.poll() is not None)
        (actor,), (timer,) = mixed.actors(), mixed.timers()
        (driver if signalled == "driver" else actor).terminate()
        until(lambda: not is_alive(actor) and not is_alive(timer))
        until(lambda: signalled == "driver" or mixed.timers())  # its successor is there to be seen
    finally:
        driver.kill()
        driver.communicate()
        mixed.gate.unlink()
    until(lambda: mixed.actors() == mixed.timers() == [])


def test_a_model_is_planned_for_the_clusters_targets(mixed, tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"quantization_config": awq}))
    site = mixed.driver(tmp_path / "home")
    limits = "--max-num-seqs 1 --max-num-batched-tokens 1 --kv-cache-dtype fp8 --budget 0.01"
    said = finish(tune(mixed, site, "--model", tmp_path, *limits.split()), 1).stderr
    assert "warning: gfx1100 has no fp8 for the KV cache" in said and said.count("warning") == 1
    assert "skipped" not in said
    queued = site.sql("SELECT target, count(*) FROM jobs WHERE shape LIKE '%int4%' GROUP BY 1")
    assert sorted(queued) == [("gfx1100:70", 3), ("gfx942:304", 3)]


def test_a_node_that_lacks_the_kernel_says_so(mixed, tmp_path):
    (info := tmp_path / "local-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: local\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tuner.tunables]\nlocal = local_tunable:LOCAL\n")
    (tmp_path / "local_tunable.py").write_text(
        "from toy_tunable import Toy\nLOCAL = Toy()\nLOCAL.name = 'local'\n"
    )
    site = mixed.driver(tmp_path / "home", PYTHONPATH=f"{tmp_path}:{ROOT}:{PLUGINS}")
    line = site.refusal("fleet tune local m=4 n=1 --gpus 1 --address", mixed.address, status=1)
    assert "an actor did not start" in line and "unknown kernel 'local'" in line


def test_a_dead_address_is_named(mixed, tmp_path):
    site, address = mixed.driver(tmp_path / "home"), f"127.0.0.1:{free_port()}"
    line = site.refusal("fleet tune toy m=4 n=1 --address", address, status=1)
    assert f"Ray at {address} cannot be reached" in line
