"""Winners travel as JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.installation import Installation

from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.exchange import winners_file
from tuner.exchange.importing import read_files, store_all

LINEAR, TARGET = registry.find("linear"), Target.parse("gfx942:304")
LOOKUP = "lookup linear n=512 k=512 dtype=bf16 --target gfx942:304"


def winner(m=16, time_us=10.0, stages=1, **key_parts):
    shape = LINEAR.shape({"m": m, "n": 512, "k": 512, "dtype": "bf16"})
    config = LINEAR.default(shape, TARGET).but(num_stages=stages)
    key = Key.of(LINEAR, shape, TARGET)._replace(**key_parts)
    return Winner(key, config, time_us, 20.0, 1e-3, "it won")


def document(*winners):
    return winners_file.dump(winners, None)


def take(store, *paths, **options):
    return store_all(store, read_files(paths), [], **options).winners


@pytest.mark.slow
def test_a_winner_is_served_on_another_machine_without_a_daemon(site, store, tmp_path):
    with store.database.write() as connection:
        store.results.put(connection, [(winner(), ["m"])])
    site.run("export --format json", tmp_path / "new/winners.json")
    other = Installation(tmp_path / "other")
    assert other.json("import", tmp_path / "new")["winners"]["tuned"] == 1
    found = other.json(f"{LOOKUP} m=9")
    assert (found["source"], found["config"]) == ("tuned", winner().config)
    assert other.run("export -").stdout == (tmp_path / "new/winners.json").read_text()


def test_importing_twice_changes_nothing(site, store, write):
    path = write("w.json", document(winner(), winner(32)))

    def state():
        tables = ("origin", "winners", "jobs")
        return [site.sql(f"SELECT * FROM {name}") for name in tables], store.publisher.current()

    assert take(store, path) == {"tuned": 2}
    before = state()
    assert take(store, path) == take(store, path, replace=True) == {"unchanged": 2}
    assert state() == before


def test_the_order_is_by_size_and_not_by_arrival():
    winners = [winner(m) for m in (128, 2, 16)]
    assert document(*winners) == document(*reversed(winners))
    lines = document(*winners).splitlines()[1:-1]
    assert [json.loads(line.rstrip(","))["shape"]["m"] for line in lines] == [2, 16, 128]


@pytest.mark.parametrize("other", [{"build": "triton-3.1.0"}, {"source": "0" * 24}])
def test_only_an_identical_key_counts_as_tuned(site, store, write, other):
    assert take(store, write("w.json", document(winner(**other)))) == {"nearest": 1}
    found = site.json(f"{LOOKUP} m=16")
    assert (found["source"], found["config"]) == ("nearest", winner().config)


def test_a_local_winner_stays_unless_replaced_and_a_revoked_one_stays_out(store, write):
    ours, theirs = winner(), winner(time_us=1.0, stages=2)
    take(store, write("ours.json", document(ours)))
    path = write("theirs.json", document(theirs))
    assert take(store, path) == {"kept": 1}
    assert store.results.winners() == [ours]
    take(store, path, replace=True)
    assert store.results.winners() == [theirs]
    store.results.revoke(theirs)
    assert take(store, path, replace=True) == {"banned": 1}
    assert store.results.winners() == []


def test_an_import_answers_a_waiting_job(store, write):
    store.queue.report({winner().key: 5}, {})
    take(store, write("w.json", document(winner())))
    assert store.queue.find([winner().key])[winner().key].state == "done"


def test_winners_of_kernels_that_are_not_here_pass_through_whole(store, write):
    key = winner().key._replace(kernel="fla.ops:chunk", shape='{"H":8,"T":64}')
    foreign = Winner(key, Config(BK=32), 5.0, None, 0.0, "it won")
    with store.database.write() as connection:
        store.results.put(connection, [(foreign, ["T"])])
    text = winners_file.dump([foreign], store)
    assert read_files([write("w.json", text)])[0].winners == [(foreign, ["T"])]
    store.results.revoke(winner())
    assert take(store, write("w.json", text.replace('"H": 8', '"H": 4'))) == {"unknown_kernel": 1}


def test_an_outdated_winner_is_respelled_and_its_reason_is_made_printable(write):
    old = winner(source="0" * 24)
    text = document(old).replace('"bf16"', '" BFloat16"').replace("it won", "it\\u001bwon")
    assert read_files([write("w.json", text)])[0].winners == [(old, ["m"])]


def test_sorted_keys_and_another_encoding_read_the_same(write):
    text = json.dumps(json.loads(document(winner())), indent=1, sort_keys=True)
    (content,) = read_files([write("w.json", text.replace("\n", "\r\n").encode("utf-16"))])
    assert content.winners == [(winner(), ["m"])]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ('"m": 16', '"m": 17', "winner 1: its shape is not a bucket"),
        ('"num_stages": 1', '"num_stages": 99', "winner 1: its config cannot run"),
        ('"num_stages": 1', '"num_stages": [1]', "config cannot hold"),
        ('"time_us": 10.0', '"time_us": NaN', "time_us must be a positive number"),
        ('"time_us": 10.0', '"time_us": 10.0, "time_us": 1', "time_us must be .* repeated key"),
        ("gfx942:304", "MI300X", "is not ARCH:UNITS"),
        ('{"format"', '// May\n{"format"', "it is not valid JSON: .*line 1"),
        ("\n]}", "", "it is truncated"),
    ],
)
def test_faults_are_named_with_their_file(write, old, new, cause):
    with pytest.raises(BadInput, match=rf"w\.json: .*{cause}"):
        read_files([write("w.json", document(winner()).replace(old, new))])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda line: "null,",
        lambda line: line.replace("10.0", "NaN"),
        lambda line: line.replace('"m": 32', '"m": 32, "m": 8'),
        lambda line: line.replace('"num_stages": 1', '"num_stages": 99'),
        lambda line: line.replace("gfx942:304", "?"),
    ],
)
def test_an_odd_winner_costs_only_itself(write, spoil):
    lines = document(winner(), winner(32), winner(64)).splitlines()
    lines[2] = spoil(lines[2])
    (content,) = read_files([write("w.json", "\n".join(lines))])
    assert [each for each, _ in content.winners] == [winner(), winner(64)]
    ((reason, count),) = content.skipped.items()
    assert (reason[:10], count) == ("winner 2: ", 1)


def test_strict_stores_nothing_beside_a_faulty_file(site, store, write):
    text = document(winner())
    files = write("good.json", text), write("cut.json", text[:-20])
    assert "cut.json" in site.refusal("import --strict", *files)
    assert store.results.winners() == []
    site.run("import", *files)
    assert len(store.results.winners()) == 1


def test_a_failure_while_storing_leaves_nothing(site, store, write):
    site.sql("DROP TABLE hints")
    assert "hints" in site.refusal("import", write("w.json", document(winner())), status=1)
    assert store.results.winners() == []


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("mnk"), inner),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data())
def test_whatever_is_accepted_can_be_stored_and_exported_again(store, write, data):
    whole = json.loads(
        document(winner(source=data.draw(st.sampled_from([winner().key.source, "x"]))))
    )
    (entry,) = whole["winners"]
    place = data.draw(st.sampled_from([entry, entry["shape"], entry["config"]]))
    place[data.draw(st.sampled_from(sorted(place)))] = data.draw(_VALUES)
    try:
        (content,) = read_files([write("w.json", json.dumps(whole))])
    except BadInput as error:
        assert "w.json: winner 1: " in str(error)
        return
    store_all(store, [content], [], replace=True)
    accepted = [each for each, _ in content.winners]
    stored = list(store.results.winners_of(each.key for each in accepted).values())
    (again,) = read_files([write("w.json", winners_file.dump(stored, store))])
    assert [(each.key, each.config) for each, _ in again.winners] == [
        (each.key, each.config) for each in accepted
    ]


@settings(max_examples=60)
@given(st.data())
def test_a_file_cut_anywhere_is_refused(write, data):
    text = document(winner(), winner(32)).rstrip()
    with pytest.raises(BadInput, match=r"truncated|empty"):
        read_files([write("w.json", text[: data.draw(st.integers(0, len(text) - 1))])])
