"""Raw plates as a long table."""

import numpy as np
import pandas as pd

DOSES = np.geomspace(0.003, 10, 8)
PLATE_OPTIONS = {"negative": "DMSO", "positive": "blank", "normalise": "viability"}


def make_plate(name, compounds, seed=0, doses=DOSES):
    """Return a plate with controls in the columns 1 and 12, and one compound in each row."""
    random = np.random.default_rng([seed, *name.encode()])
    wells = []
    for row in "ABCD":
        wells.append((f"{row}01", "DMSO", None, None, random.normal(1000, 20)))
        wells.append((f"{row}12", "blank", None, None, random.normal(50, 5)))
    for row, compound in zip("ABCDEFGH", compounds, strict=False):
        signals = 50 + 950 / (1 + doses / 10 ** random.uniform(-1.3, 0)) + random.normal(0, 20, len(doses))
        for column, (dose, signal) in enumerate(zip(doses, signals, strict=True), 2):
            wells.append((f"{row}{column:02}", "sample", compound, dose, signal))
    return pd.DataFrame(wells, columns=["Well", "Type", "Compound", "Conc (uM)", "Signal"]).assign(Plate=name)
