"""Keys, jobs and winners for the store, which knows no kernel and takes any."""

import json

from sqlalchemy import text

from tuner.client.snapshot import Snapshot
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.core.space import Config
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.db.queue import ClaimFilter

CLAIMABLE = ClaimFilter(["gfx942:304"], "triton-3.6.0", ["source"])
A, B, C = (Config(step=step) for step in range(3))


def key(n=1, **parts):
    shape = json.dumps({"m": 16, "n": n})
    return Key("gfx942:304", "toy", shape, "source", "triton-3.6.0")._replace(**parts)


def winner(of, config=A, time_us=1.0):
    return Winner(of, config, time_us, 2.0, 1e-4, "it was fastest")


def trial(config=A, outcome=Outcome.OK, **others):
    return Trial(config, Phase.SEARCH, outcome, **others)


def claimed(store, of, card="card"):
    store.queue.request([of], anew=True)
    able = ClaimFilter([of.target], of.build, [of.source], [key_id(of)])
    return store.queue.claim("host:1:0", able, card)


def tuned(store, of, config=A):
    job = claimed(store, of)
    assert store.results.record(job, trial(config, time_us=1.0))
    assert store.results.promote(job, winner(of, config), ["m"])


def job_of(store, of):
    return store.queue.find([of])[of]


def sql(store, query):
    with store.database.write() as connection:
        result = connection.execute(text(query))
        return result.all() if result.returns_rows else None


def let_pass(store, seconds):
    """Move the database's deadlines, as if that time had passed."""
    sql(store, f"UPDATE jobs SET lease_until = lease_until - {seconds}")
    sql(store, f"UPDATE jobs SET not_before = not_before - {seconds}")


def published(store):
    store.publisher.publish()
    return Snapshot(store.publisher.current())
