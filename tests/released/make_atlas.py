"""Write atlas.pkl. Run it with version 0.2.0 (commit 9414240) on the path."""

import pickle
from pathlib import Path

from sklearn.datasets import load_digits

from cllib import ContinualClassifier

X, y = load_digits(return_X_y=True)
learner = ContinualClassifier(max_bytes=130_000)
for start in range(0, 1500, 30):
    learner.partial_fit(X[start : start + 30], y[start : start + 30] % 5)
saved = {"learner": learner, "probabilities": learner.predict_proba(X[-20:])}
Path(__file__).with_name("atlas.pkl").write_bytes(pickle.dumps(saved))
