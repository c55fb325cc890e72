"""Save tiny random models with Keras itself, each with the probabilities that Keras gives.

Run it where Keras is installed, which is no dependency of this project:

    python make.py keras       # Keras 3, or Keras 2.2.4 on Python 3.7 and TensorFlow 1.15
    python make.py tf_keras    # the last Keras 2

It writes MODULE-VERSION.tar.xz beside itself.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

keras = importlib.import_module(sys.argv[1])
L = keras.layers
VERSION = keras.__version__
IS_OLD, IS_3 = VERSION.startswith("2.2."), VERSION.startswith("3.")
V, IDS = 23, np.array([5, 1, 9, 9, 3, 10, 7, 4, 8, 2, 6])
ALL = {"return_sequences": True}
HARD, SOFT = ({"recurrent_activation": name, **ALL} for name in ("hard_sigmoid", "sigmoid"))


def embedding(size=5, **options):
    return L.Embedding(V, size, **options)


def softmax():
    return L.Dense(V, activation="softmax")


def sequential(*layers, shape=(None,), batch=None):
    first = {"batch_shape" if IS_3 else "batch_input_shape": (batch, *shape)}
    return keras.Sequential([L.InputLayer(**first), *layers])


def stack(*layers):
    return sequential(embedding(), *layers, softmax())


def functional(forward):
    ids = L.Input((None,))
    return keras.Model(ids, forward(ids))


def chain(ids):
    x = L.GRU(6, name="z", return_state=True, **SOFT)(embedding(6, mask_zero=True)(ids))[0]
    return softmax()(L.GRU(6, name="a", **SOFT)(x))


def residual(ids):
    x = embedding(6)(ids)
    return softmax()(L.Add()([x, L.LSTM(6, **SOFT)(x)]))


def twice(ids):
    layer = L.LSTM(6, **SOFT)
    return softmax()(layer(layer(embedding(6)(ids))))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru, self.dense = embedding(6), L.GRU(6, **ALL), L.Dense(V)

    def call(self, ids):
        return self.dense(self.gru(self.embedding(ids)))


READ = {
    "lstm": lambda: stack(L.LSTM(7, **ALL), L.Dropout(0.5), L.LSTM(6, **ALL)),
    "lstm_hard": lambda: stack(L.LSTM(6, **HARD)),
    "gru": lambda: stack(L.GRU(6, **ALL)),
    "gru_before": lambda: stack(*(L.GRU(n, reset_after=False, **SOFT) for n in (7, 6))),
    "gru_before_hard": lambda: stack(L.GRU(6, reset_after=False, **HARD)),
    "gru_after_hard": lambda: stack(L.GRU(6, reset_after=True, **HARD)),
    "gru_no_bias": lambda: stack(L.GRU(6, reset_after=False, use_bias=False, **SOFT)),
    "simple_relu": lambda: stack(L.SimpleRNN(6, activation="relu", **ALL)),
    "cell": lambda: stack(L.RNN(L.LSTMCell(6), **ALL)),
    "functional": lambda: functional(chain),
    "stateful": lambda: sequential(
        embedding(),
        L.LSTM(6, stateful=True, **ALL),
        L.TimeDistributed(L.Dense(V)),
        L.Activation("softmax"),
        shape=(len(IDS),),
        batch=1,
    ),
    "one_hot_last": lambda: sequential(L.LSTM(6), softmax(), shape=(None, V)),
    "projection": lambda: stack(L.LSTM(6, **SOFT), L.Dense(4)),
}
REFUSED = {
    "relu_head": lambda: stack(L.LSTM(6, **SOFT), L.Dense(6, activation="relu")),
    "relu_lstm": lambda: stack(L.LSTM(6, activation="relu", **ALL)),
    "backwards": lambda: stack(L.LSTM(6, go_backwards=True, **ALL)),
    "bidirectional": lambda: stack(L.Bidirectional(L.LSTM(3, **ALL))),
    "norm": lambda: stack(L.LSTM(6, **SOFT), L.BatchNormalization()),
    "squashed": lambda: stack(L.LSTM(6, **SOFT), L.Activation("tanh")),
    "dense_below": lambda: sequential(embedding(6), L.Dense(6), L.LSTM(6, **SOFT), softmax()),
    "mixed_gates": lambda: stack(L.LSTM(6, **SOFT), L.LSTM(6, **HARD)),
    "residual": lambda: functional(residual),
    "twice": lambda: functional(twice),
    "scalar_input": lambda: sequential(L.LSTM(6, **SOFT), softmax(), shape=(None, 1)),
    "classifier": lambda: sequential(embedding(), L.LSTM(6, **SOFT), L.Dense(2)),
}
if IS_OLD:  # these run only on a GPU, so Keras converts their weights for the second model
    READ["cudnn_lstm"] = lambda: stack(L.CuDNNLSTM(7, **ALL), L.CuDNNLSTM(6, **ALL))
    READ["cudnn_gru"] = lambda: stack(L.CuDNNGRU(6, **ALL))
    ON_CPU = {
        "cudnn_lstm": lambda: stack(L.LSTM(7, **SOFT), L.LSTM(6, **SOFT)),
        "cudnn_gru": lambda: stack(L.GRU(6, reset_after=True, **SOFT)),
    }
else:
    READ["subclassed"], ON_CPU = Subclassed, {}


def probabilities(name, model):
    """After each of `IDS`: (time, tokens)."""
    if name == "one_hot_last":
        rows = [np.eye(V)[IDS[None, : n + 1]] for n in range(len(IDS))]
        return np.concatenate([model.predict_on_batch(row) for row in rows])
    found = np.asarray(model.predict_on_batch(IDS[None]))[0]
    return np.exp(found) / np.exp(found).sum(1, keepdims=True) if name == "subclassed" else found


def main():
    folder, rng = Path(tempfile.mkdtemp()), np.random.RandomState(0)
    for name, build in {**READ, **REFUSED}.items():
        keras.backend.clear_session()
        if IS_OLD:  # so that a graph may hold CuDNN's operations, as long as they are not run
            tf = importlib.import_module("tensorflow")
            config = tf.ConfigProto(graph_options=tf.GraphOptions(place_pruned_graph=True))
            keras.backend.set_session(tf.Session(config=config))
        model, stem = build(), str(folder / name)
        if name == "subclassed":
            model(IDS[None])
        model.set_weights([rng.normal(0, 0.8, w.shape) for w in model.get_weights()])
        if name == "lstm":  # so that the file holds an optimiser's state too
            model.compile("adam", "sparse_categorical_crossentropy")
            model.train_on_batch(IDS[None, :-1], IDS[None, 1:, None])
        if name != "subclassed":
            model.save(stem + ".h5")
            Path(stem + ".json").write_text(model.to_json())
        if not IS_3:
            model.save_weights(stem + "_weights.h5")
        if not IS_OLD:
            model.save(stem + ".keras")
            model.save_weights(stem + ".weights.h5")
        if name in ON_CPU:
            model = ON_CPU[name]()
            model.load_weights(stem + "_weights.h5")
        if name in READ:
            found = {"ids": IDS.tolist(), "probabilities": probabilities(name, model).tolist()}
            Path(stem + ".expected").write_text(json.dumps(found))
    shutil.make_archive(str(Path(__file__).with_name(sys.argv[1] + "-" + VERSION)), "xztar", folder)
    shutil.rmtree(folder)


main()
