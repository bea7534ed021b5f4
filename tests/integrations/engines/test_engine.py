"""A second engine takes one folder and one entry point."""

import json
import os
import shutil
import sys
import textwrap

import pytest
from support.installation import ROOT, finish

FILES = {
    # The engine, which knows nothing of tuner.
    "tiny/__init__.py": "from tiny.layers import activate",
    "tiny/layers.py": """
        def activate(layer, x):
            return "theirs"

    """,
    "tiny/server.py": """
        def start():
            pass

        class Worker:
            def load(self, then):
                return then()
    """,
    # Its integration.
    "tuner_tiny/__init__.py": """
        from tuner.integrations.engines.engine import CONFIGS, Engine

        ENGINE = Engine(
            package="tiny",
            startup="tiny.server:start",
            patches={
                CONFIGS: {"tiny.server": "tuner_tiny.patches:watch_worker"},
                "activation": {"tiny.layers": "tuner_tiny.patches:replace_activation"},
            },
            kernels=["tuner_tiny.patches:COPY"],
        )
    """,
    "tuner_tiny/patches.py": """
        from tuner import Config, Cost, Count, Space, Tunable
        from tuner.integrations.engines import lifecycle

        class Copy(Tunable):
            name, fields = "tiny-copy", [Count("n")]
            default = lambda self, shape, target: Config(block=1)
            space = lambda self, shape, target: Space({"block": [1, 2]})
            cost = lambda self, shape: Cost(0, shape["n"])
            inputs = run = reference = None

        COPY = Copy()

        def watch_worker(server):
            server.Worker.load = lifecycle.holding_gpu(server.Worker.load)

        def replace_activation(layers):
            stock = layers.activate

            def activate(layer, x):
                from tuner.integrations.engines.fallback import fall_back, problem_of

                if not problem_of(layer):
                    try:
                        return f"ours {1 // x}"
                    except Exception as error:
                        fall_back(layer, error)
                return stock(layer, x)

            layers.activate = activate
    """,
    "tuner_tiny-1.dist-info/METADATA": "Name: tuner-tiny\nVersion: 1",
    "tuner_tiny-1.dist-info/entry_points.txt": "[tuner.engines]\ntiny = tuner_tiny:ENGINE",
}
SERVE = """
    import os, tiny, tiny.server
    from tuner.client.hold import is_held
    from tuner.core.home import Home

    home = Home.from_environment()
    tiny.server.start()
    print(os.environ.get("TUNER_MODE"), os.path.exists(os.environ.get("TUNER_SNAPSHOT", "")))
    print(tiny.server.Worker().load(lambda: is_held(home)), is_held(home))
    print(tiny.activate.__module__)
"""


@pytest.fixture
def tiny(site, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    site.environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    return site


def test_injection_pins_holds_and_patches_the_parts_that_are_asked_for(tiny):
    code = textwrap.dedent(SERVE)
    ran = tiny.run("run --kernels --", sys.executable, "-c", code)
    assert (ran.stdout, ran.stderr) == ("frozen True\nTrue False\ntuner_tiny.patches\n", "")
    code = f"import tuner.auto\n{code}"
    assert tiny.python(code).stdout == "frozen True\nTrue False\ntiny.layers\n"
    assert tiny.python(code, TUNER_TINY="off").stdout == "None False\nFalse False\ntiny.layers\n"
    assert "some of activation" in tiny.refusal("run true", TUNER_TINY="moe")


def test_its_kernels_are_found_by_name(tiny):
    assert tiny.miss("tiny-copy", n=3) == "default"
    code = "from tuner.core import registry; print(*registry.names())"
    assert "tiny-copy" in tiny.python(code).stdout.split()


@pytest.mark.slow
def test_layers_fall_back_alone_and_its_kernels_get_their_own_winner_even_if_outdated(tiny):
    code = """
        import tuner.auto, tiny, torch, types
        from tuner import Config
        from tuner.core.home import Home
        from tuner.core.key import Key
        from tuner.core.target import CPU
        from tuner.core.trial import Winner
        from tuner.db import Store
        from tuner.integrations.engines.winners import own_winner
        from tuner_tiny.patches import COPY

        a, b = types.SimpleNamespace(), types.SimpleNamespace()
        print([tiny.activate(*call) for call in ((a, 1), (a, 0), (a, 1), (b, 1))])

        current, old = (Key.of(COPY, {"n": n}, CPU) for n in (4, 8))
        with Store(Home.from_environment()) as store:
            with store.database.write() as connection:
                for key, block in ((current, 1), (old._replace(source="older"), 2)):
                    winner = Winner(key, Config(block=block), 1.0, 2.0, 0.0, "")
                    store.results.put(connection, [(winner, ["n"])])
            store.publisher.publish()
        print([own_winner(COPY, {"n": n}, torch.device("cpu")) for n in (4, 8, 16)])
    """
    ran = tiny.python(code, TUNER_TINY="activation")
    assert ran.stdout.splitlines() == [
        "['ours 1', 'theirs', 'theirs', 'ours 1']",
        "[{'block': 1}, {'block': 2}, None]",
    ]
    assert ran.stderr.count("a layer stays on the engine's kernel") == 1
    misses = [json.loads(path.read_text())["key"] for path in tiny.home.glob("spool/*.json")]
    assert sorted(json.loads(key["shape"])["n"] for key in misses) == [8, 16]


def test_an_engine_whose_code_is_gone_costs_a_warning(tiny, tmp_path):
    shutil.rmtree(tmp_path / "tuner_tiny")
    ran = tiny.run("run --", sys.executable, "-c", "import tiny; print('served')")
    assert ran.stdout == "served\n"
    assert "engine tiny (tuner_tiny:ENGINE) failed to load" in ran.stderr


def test_without_its_metadata_tuner_says_so_and_keeps_its_built_in_kernels(site, tmp_path):
    (tmp_path / "tuner").symlink_to(ROOT / "tuner")
    code = """
        import sys, tuner
        from tuner.core import registry

        print(registry.find("linear").name, "importlib.metadata" in sys.modules)
        for name in ("vllm-moe", "module:kernel"):
            try:
                registry.find(name)
            except tuner.TunerError as error:
                print(error)
    """
    bare = site.spawn("-S", "-P", "-c", textwrap.dedent(code), PYTHONPATH=str(tmp_path))
    built_in, *others = finish(bare).stdout.splitlines()
    assert built_in == "linear False"
    assert [line.endswith("install triton-tuner again") for line in others] == [True, True]
