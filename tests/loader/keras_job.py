"""Keras on a loader, against the same calls on arrays. It is a script, as Keras takes its backend
from the environment when it is first imported: `python -m tests.loader.keras_job QUICK_COUNT`."""

import os
import sys
import warnings

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import Items, examples, saved

ROWS = 22  # so that batches have only two shapes
X = np.random.default_rng(0).normal(size=(ROWS, 2)).astype("float32")
Y = (X[:, :1] > X[:, 1:]).astype("float32")
W = np.linspace(0.5, 2, ROWS, dtype="float32")


class Scores(keras.Model):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(2, 1), initializer="ones")

    def call(self, x):
        return (x["x"] if isinstance(x, dict) else x) @ self.kernel


def new_model(**options):
    return compiled(Scores(), **options)


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True, **options)
    return model


class Log(keras.callbacks.Callback):
    "Each step's number and running loss. It stops `fit` after so many."

    def __init__(self, stop=None):
        super().__init__()
        self.stop = stop
        self.steps = []

    def on_train_batch_end(self, batch, logs):
        self.steps.append([batch, float(logs["loss"])])
        if len(self.steps) == self.stop:
            self.model.stop_training = True


def assert_close(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for pair in zip(keras.tree.flatten(actual), keras.tree.flatten(expected)):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


def maybe(strategy):
    return st.none() | strategy


STEPS = maybe(st.integers(1, 4))
FIT = st.fixed_dictionaries(
    {
        "call": st.just("fit"),
        "epochs": st.integers(1, 3),
        "initial_epoch": st.integers(0, 1),
        "shuffle": st.booleans(),
        "class_weight": maybe(st.just({0: 1, 1: 3})),
        "steps_per_epoch": STEPS,
        "validation_data": st.booleans(),
        "validation_steps": STEPS,
        "validation_freq": st.sampled_from([1, 2, [1, 3]]),
        "stop": maybe(st.integers(1, 5)),
    }
)
EVALUATE = st.fixed_dictionaries(
    {"call": st.just("evaluate"), "steps": STEPS, "return_dict": st.booleans()}
)
PREDICT = st.fixed_dictionaries({"call": st.just("predict"), "steps": STEPS})


def for_keras(form, rows, weighted, **options):
    columns = {"x": X[:rows], "y": Y[:rows]} | ({"w": W[:rows]} if weighted else {})
    if form == "tuple":
        return jdl.DataLoader(tuple(columns.values()), batch_size=4, **options).as_keras()
    loader = jdl.DataLoader(columns, batch_size=4, **options)
    return loader.as_keras("x" if form == "named" else None, "y", "w" if weighted else None)


def run(model, call, stop=None, **arguments):
    if call != "fit":
        return getattr(model, call)(**arguments)
    history = model.fit(callbacks=[log := Log(stop)], **arguments).history
    return history, log.steps, model.get_weights()


@settings(
    max_examples=examples(int(sys.argv[1])),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    calls=st.lists(FIT | FIT.map(dict) | EVALUATE | PREDICT, min_size=1, max_size=3),
    rows=st.sampled_from([18, 22, 16, 10, 8, 2]),
    form=st.sampled_from(["tuple", "named", "others"]),
    weighted=st.booleans(),
    options=st.sampled_from([{}, {"num_workers": 2}, {"with_info": True}]),
    per_execution=st.sampled_from([1, 1, 2, 3]),
    recompile=st.booleans(),
    reuse=st.booleans(),
    verbose=st.sampled_from([0, 2]),
)
def same_as_on_arrays(
    calls, rows, form, weighted, options, per_execution, recompile, reuse, verbose
):
    ours, theirs = (new_model(steps_per_execution=per_execution) for _ in range(2))
    if per_execution > 1:  # Keras's `predict` can't build a model from a group of batches
        ours.build(None)
        theirs.build(None)
    data = for_keras(form, rows, weighted, **options)
    for call in calls:
        call = {**call, "verbose": verbose}
        if not reuse:
            data = for_keras(form, rows, weighted, **options)
        on_loader = {"x": data}
        on_arrays = {"x": X[:rows], "batch_size": 4}
        if call["call"] != "predict":
            on_arrays |= {"y": Y[:rows], "sample_weight": W[:rows] if weighted else None}
        if call["call"] == "fit":
            call["epochs"] += call["initial_epoch"]
            on_arrays["shuffle"] = False  # the order is the loader's, whatever Keras is told
            if weighted:  # Keras refuses the two together
                call["class_weight"] = None
            if call.pop("validation_data"):
                on_loader["validation_data"] = for_keras(form, 14, False)
                on_arrays |= {"validation_data": (X[:14], Y[:14]), "validation_batch_size": 4}
        assert_close(run(ours, **call | on_loader), run(theirs, **call | on_arrays))
        if recompile:
            compiled(ours, steps_per_execution=per_execution)
            compiled(theirs, steps_per_execution=per_execution)


class Recorder(Scores):
    "Its inputs are the rows' numbers, which it notes as it trains."

    def __init__(self):
        super().__init__()
        self.note = (rows := []).append
        self.seen = lambda: rows

    def train_step(self, state, data):
        self.note(np.asarray(data[0])[:, 0].astype(int).tolist())
        return {"loss": 0.0}, state


def numbered(endless=False, backend="jax", **options):
    data = jdl.as_dataset((np.arange(ROWS, dtype="float32").repeat(2).reshape(-1, 2), Y))
    data = data.repeat() if endless else data
    return jdl.DataLoader(data, backend, batch_size=4, shuffle=True, **options)


def trained_on(data, **arguments):
    model = compiled(Recorder())
    model.fit(data, verbose=0, **arguments)
    return model.seen()


def batches_of(loader, count):
    "Of `count` steps, across epochs."
    found = []
    while len(found) < count:
        for x, _ in loader:
            found.append(x[:, 0].astype(int).tolist())
            if len(found) == count:
                break
    return found


def the_order_is_the_loaders():
    expected = batches_of(numbered(), 18)
    for shuffle in (True, False):
        assert trained_on(numbered().as_keras(), epochs=3, shuffle=shuffle) == expected
        data = numbered().as_keras()
        assert trained_on(data, epochs=5, steps_per_epoch=3, shuffle=shuffle) == expected[:15]
    for steps in (1, 2):
        loader = numbered()
        assert trained_on(loader.as_keras(), steps_per_epoch=steps) == expected[:steps]
        assert trained_on(loader.as_keras(), steps_per_epoch=steps) == expected[6 : 6 + steps]
    endless = numbered(endless=True).as_keras()
    assert trained_on(endless, epochs=3, steps_per_epoch=4) == batches_of(numbered(True), 12)
    loader = numbered(endless=True)
    one, other = (trained_on(loader.as_keras(), steps_per_epoch=1) for _ in range(2))
    assert one == batches_of(numbered(True), 1) != other
    inputs = jdl.DataLoader(jdl.as_dataset(X).repeat(), batch_size=4).as_keras()
    assert_close(new_model().predict(inputs, steps=2, verbose=0), X[:8].sum(1, keepdims=True))


def each_row_is_read_once():
    read = []
    rows = jdl.as_dataset((X, Y)).map(lambda row: read.append(1) or row)
    data = jdl.DataLoader(rows, batch_size=4, shuffle=True).as_keras()
    trained_on(data, epochs=2, shuffle=True)
    assert 2 * ROWS <= len(read) <= 2 * ROWS + 12  # and those from which the model is built


def a_run_resumes():
    expected = batches_of(numbered(), 18)
    for done in (2, 5, 6, 10):
        loader = numbered()
        epoch, step = divmod(done, len(loader))
        loader.set_epoch(epoch)
        loader.set_step(step)
        assert trained_on(loader.as_keras(), initial_epoch=epoch, epochs=3) == expected[done:]
    loader = numbered(endless=True)
    loader.set_step(7)
    found = trained_on(loader.as_keras(), steps_per_epoch=3)
    assert found == batches_of(numbered(endless=True), 10)[7:]

    loader = numbered()
    follow = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: loader.set_epoch(n))
    found = trained_on(loader.as_keras(), initial_epoch=1, epochs=3, callbacks=[follow])
    assert found == expected[6:]

    states = []
    loader = numbered()
    saver = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(saved(loader)))
    trained_on(loader.as_keras(), epochs=2, callbacks=[saver])
    loader = numbered()
    loader.load_state_dict(states[0])
    assert trained_on(loader.as_keras(), epochs=2) == expected[6:]


def a_resumed_run_has_no_empty_epoch():
    expected = batches_of(numbered(), 10)
    loader = numbered()
    loader.set_step(4)
    assert trained_on(loader.as_keras(), steps_per_epoch=4, epochs=2) == expected[4:]
    loader = numbered()
    loader.set_step(2)
    model = compiled(Recorder())
    options = {"steps_per_epoch": 2, "epochs": 5, "verbose": 0}
    with pytest.raises(RuntimeError, match="empty epoch.*call fit again"):
        model.fit(data := loader.as_keras(), initial_epoch=1, **options)
    model.fit(data, initial_epoch=3, **options)
    assert model.seen() == expected[2:]


def fields_are_picked():
    columns = {"a": X, "in": {"b": W}, "y": Y, "id": ["text"] * ROWS}
    loader = jdl.DataLoader(columns, batch_size=4)
    assert_close(loader.as_keras(["a", "in.b"], "y")[1], ([X[4:8], W[4:8]], Y[4:8]))
    assert_close(next(iter(loader.as_keras({"left": "a"}))), ({"left": X[:4]},))
    with pytest.raises(ValueError, match="no field 'label'"):
        trained_on(loader.as_keras("a", "label"))
    with pytest.raises(TypeError, match="x must name a field"):
        loader.as_keras(X)


def refusals_have_a_way_out():
    with pytest.raises(ValueError, match="Omit pad_batches"):
        numbered(pad_batches=True).as_keras()
    with pytest.raises(ValueError, match="Omit microbatches"):
        numbered(microbatches=2, drop_last=True).as_keras()

    some = jdl.as_dataset((X, Y)).filter(lambda row: row[1][0] > 0)
    loader = jdl.DataLoader(some, batch_size=4)
    with pytest.raises(ValueError, match=r"repeat\(\).*generator"):
        loader.as_keras()
    kept = Y[:, 0] > 0
    loss = new_model().evaluate(((x, y) for x, y in loader), verbose=0)
    assert_close(loss, new_model().evaluate(X[kept], Y[kept], verbose=0))

    def row(number):
        return np.float32([number, number]), Y[0]

    endless = jdl.DataLoader(jdl.as_dataset(Items(1000, row)).repeat(), batch_size=2).as_keras()
    assert trained_on(endless, epochs=2, steps_per_epoch=1) == [[0, 1], [2, 3]]
    once = ((x, y) for x, y in jdl.DataLoader(map(row, range(1000)), batch_size=2))
    assert trained_on(once, epochs=2, steps_per_epoch=1) == [[0, 1], [2, 3]]

    sampler = jdl.BudgetBatchSampler({"n": np.arange(1, ROWS + 1)}, {"n": 30}, shuffle=True)
    loader = jdl.DataLoader((X, Y), batch_sampler=sampler)
    with pytest.raises(ValueError, match="one epoch at a time"):
        trained_on(loader.as_keras(), epochs=9)
    for _ in range(3):
        assert sum(map(len, trained_on(loader.as_keras()))) == ROWS

    data = numbered().as_keras()
    with pytest.raises(RuntimeError, match="anew for each"):
        trained_on(data, validation_data=data, epochs=2, steps_per_epoch=2)
    data = numbered().as_keras()
    data.workers = 2
    with pytest.raises(ValueError, match="num_workers"):
        trained_on(data)


def large_integers_are_refused():
    model = keras.Sequential([keras.Input((1,), dtype="int64"), keras.layers.Identity()])
    ids = np.int64([[1], [2], [3], [2**31 - 1]])
    found = model.predict(jdl.DataLoader({"id": ids}, batch_size=2).as_keras("id"), verbose=0)
    assert found.tolist() == ids.tolist()
    loader = jdl.DataLoader({"id": ids + 1, "small": ids}, batch_size=2)
    with pytest.raises(ValueError, match="2147483648 does not fit.*jax_enable_x64"):
        model.predict(loader.as_keras("id"), verbose=0)
    assert model.predict(loader.as_keras("small"), verbose=0).tolist() == ids.tolist()
    with jax.enable_x64(True):
        assert loader.as_keras("id")[1][0].tolist() == [[4], [2**31]]


def damaged_rows_are_skipped():
    def checked(row):
        if 4 <= row[0][0] < 9:  # a whole batch, and one more row
            raise ValueError("damaged")
        return row

    rows = jdl.as_dataset((np.arange(12, dtype="float32").repeat(2).reshape(-1, 2), Y[:12]))
    rows = rows.map(checked)
    options = {"batch_size": 4, "on_error": "skip"}
    with pytest.warns(UserWarning, match="damaged"):
        with pytest.raises(RuntimeError, match=r"skipped.*repeat\(\)"):
            trained_on(jdl.DataLoader(rows, **options).as_keras())
        found = trained_on(jdl.DataLoader(rows.repeat(), **options).as_keras(), steps_per_epoch=4)
    assert list(map(set, found)) == [{0, 1, 2, 3}, {9, 10, 11}] * 2  # with copies, to stay full


def backends_agree():
    for backend in sys.argv[2:]:
        assert trained_on(numbered(backend=backend).as_keras()) == batches_of(numbered(), 6)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Your input ran out|`shuffle=True` was passed")
    the_order_is_the_loaders()
    each_row_is_read_once()
    a_run_resumes()
    a_resumed_run_has_no_empty_epoch()
    fields_are_picked()
    refusals_have_a_way_out()
    large_integers_are_refused()
    damaged_rows_are_skipped()
    backends_agree()
    same_as_on_arrays()
    print("Keras", keras.__version__)
