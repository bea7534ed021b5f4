"""The pool of compile workers."""

from contextlib import closing

from tuner.core import registry
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.daemon import compilers
from tuner.settings import Settings


def test_a_worker_keeps_to_one_architecture_and_the_pool_to_its_size(tmp_path, monkeypatch):
    workers = []

    class Worker:
        calls, is_alive = 0, True

        def __init__(self, *_, **__):
            self.targets = []
            workers.append(self)

        def call(self, method, seconds, key, **_):
            self.targets.append(key.target)
            return {"binaries": []}

        def stop(self):
            self.is_alive = False

    monkeypatch.setattr(compilers, "Worker", Worker)
    linear = registry.find("linear")
    shape = linear.shape({"m": 1, "n": 8, "k": 8, "dtype": "fp8"})
    with closing(compilers.Compilers(Settings(compile_workers=2), tmp_path)) as pool:
        for target in ("gfx942:304", "gfx950:256", "gfx942:38", "gfx1201:64"):
            pool.submit(Key.of(linear, shape, Target.parse(target)), Config()).result()
        assert sum(worker.is_alive for worker in workers) == 2
    served = [worker.targets for worker in workers]
    assert served == [["gfx942:304", "gfx942:38"], ["gfx950:256"], ["gfx1201:64"]]
